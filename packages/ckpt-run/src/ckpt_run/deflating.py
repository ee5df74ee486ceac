"""How a bundle's zip deflates weights, for the tool that writes it and the one that budgets it."""

import zlib
from typing import Any

_LARGEST_BLOCKS = 9  # zlib's memLevel. Each block of 32 kB carries its own code table


def weight_compressor() -> Any:
    """Plain deflate with Huffman coding alone. A block that would not shrink is stored.

    Weights hold no repeats worth a match: zlib's default finds short ones that cost more than
    they save, and takes several times as long.
    """
    return zlib.compressobj(
        wbits=-zlib.MAX_WBITS, memLevel=_LARGEST_BLOCKS, strategy=zlib.Z_HUFFMAN_ONLY
    )


def deflated_bytes(weights: bytes | memoryview) -> int:
    compressor = weight_compressor()
    return len(compressor.compress(weights)) + len(compressor.flush())
