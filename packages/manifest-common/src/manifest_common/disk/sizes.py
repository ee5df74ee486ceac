"""Byte sizes as people write and read them."""

import re
from decimal import Decimal

from manifest_common.errors import UsageError

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Read `25MiB` (powers of 1,024), `25MB` or `25M` (powers of 1,000), or plain bytes."""
    match = _SIZE.fullmatch(text.strip())
    if match:
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        if size := int(Decimal(number) * (1024 if binary else 1000) ** power):
            return size
    raise UsageError(f"{text!r} is not a size; write a positive one like 25MiB, 2GB or 1000000")


def format_size(size: float) -> str:
    """Write a size in binary units, such as `24.3 MiB`."""
    if size < 1024:
        return f"{size:.0f} B"
    for unit in ("KiB", "MiB", "GiB"):
        size /= 1024
        if size < 1024:
            return f"{size:.1f} {unit}"
    return f"{size / 1024:.1f} TiB"
