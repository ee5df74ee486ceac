"""Layer numbers as people write them: `3,7-9`."""

import re
from collections.abc import Iterable

from manifest_common.errors import UsageError

MAX_LAYERS = 10_000
_ITEM = re.compile(r"([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?")


def parse_layers(text: str) -> tuple[int, ...]:
    """Turn `3,7-9` into `(3, 7, 8, 9)`."""
    layers: set[int] = set()
    for item in text.split(","):
        match = _ITEM.fullmatch(item.strip())
        if match is None:
            raise UsageError(f"{item.strip()!r} is not a layer or a range; write it like 3,7-9")
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise UsageError(f"the range {match[0]} runs backwards; write {last}-{first}")
        if last >= MAX_LAYERS:
            raise UsageError(f"layer {last} is past the limit of {MAX_LAYERS:,} layers")
        layers.update(range(first, last + 1))
    return tuple(sorted(layers))


def runs(layers: Iterable[int]) -> list[range]:
    """Group layer numbers into runs of neighbours."""
    found: list[range] = []
    for layer in sorted(layers):
        start = found.pop().start if found and found[-1].stop == layer else layer
        found.append(range(start, layer + 1))
    return found


def format_layers(layers: Iterable[int]) -> str:
    """Turn `(3, 7, 8, 9)` into `3,7-9`."""
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs(layers))
