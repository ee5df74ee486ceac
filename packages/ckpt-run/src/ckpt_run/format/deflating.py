"""How a bundle's zip compresses weights, which a budget for the download has to foresee."""

import zlib


def weights_compressor() -> "zlib._Compress":
    """Raw deflate with Huffman codes alone: in weights, short matches cost more than they save."""
    return zlib.compressobj(wbits=-zlib.MAX_WBITS, strategy=zlib.Z_HUFFMAN_ONLY)
