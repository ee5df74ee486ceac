"""The Neural Engine's limits, as reported. docs/reference/neural-engine.md has the sources."""

MAX_FILE_BYTES = 950 * 10**6
MAX_WIDTH = 2**14
MAX_PRODUCT = 2.0**14  # half of where a product becomes infinite
PALETTE_GROUP = 8  # the output channels that share a table
SMALLEST_NORMAL = 2.0**-14  # a device may read a smaller float16 as zero
PRODUCTS = ("conv", "linear", "matmul")
