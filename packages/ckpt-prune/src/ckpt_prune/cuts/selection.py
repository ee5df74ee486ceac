"""From what the user asked for to the layers that go, or to the cuts that a search may try."""

from collections.abc import Sequence
from dataclasses import dataclass

from ckpt_prune.cuts.candidates import Allowed, Drop, spans
from ckpt_prune.cuts.cut_plan import cut_text_config
from ckpt_prune.cuts.remap import UnsupportedCutError
from ckpt_prune.options import Selection
from ckpt_prune.structure.anatomy import Anatomy
from ckpt_prune.structure.schedules import block_ends
from manifest_common.errors import ToolError


@dataclass(frozen=True)
class Search:
    """A cut left to scoring: `count` layers, among the sets that are `allowed`."""

    count: int
    allowed: Allowed
    example: Drop


def valid_depths(anatomy: Anatomy, keep_vision: bool = False) -> list[int]:
    """Return the prefixes that are whole blocks and that a config can describe."""
    ends = block_ends(anatomy.types)
    return [n for n in ends if not _refusal(anatomy, range(n, anatomy.depth), keep_vision)]


def select(
    anatomy: Anatomy, selection: Selection, by_score: bool, keep_vision: bool
) -> Drop | Search:
    """Return the layers to drop, or the search that will find them."""
    depth = anatomy.depth
    if selection.layers is not None:
        return _after_prefix(anatomy, selection.layers)
    if selection.drop_layers is not None:
        dropped = tuple(sorted(set(selection.drop_layers)))
        if missing := [layer for layer in dropped if not 0 <= layer < depth]:
            raise ToolError(f"there is no layer {missing[0]}: they are numbered 0 to {depth - 1}")
        if len(dropped) == depth:
            raise ToolError(f"that drops all {depth} layers; keep at least one")
        return dropped
    if selection.drop is None and not by_score:
        return _deepest_fitting_prefix(anatomy, selection, keep_vision)
    return _search(anatomy, selection, keep_vision)


def _after_prefix(anatomy: Anatomy, layers: int) -> Drop:
    if layers > anatomy.depth:
        raise ToolError(f"--layers {layers} is more than the model's {anatomy.depth} layers")
    if layers not in (ends := block_ends(anatomy.types)):
        raise ToolError(
            f"--layers {layers} would split a block of this hybrid stack; "
            f"choose one of {', '.join(map(str, ends))}"
        )
    return tuple(range(layers, anatomy.depth))


def _deepest_fitting_prefix(anatomy: Anatomy, selection: Selection, keep_vision: bool) -> Drop:
    depths = valid_depths(anatomy, keep_vision)
    sizes = {n: anatomy.text_size(range(n)).parameters for n in depths}
    if fitting := [n for n, size in sizes.items() if selection.fits(size)]:
        return tuple(range(max(fitting), anatomy.depth))
    if len(depths) == 1 and (refusal := _refusal(anatomy, [anatomy.depth - 1], keep_vision)):
        raise refusal
    low, high = selection.min_params or 0, selection.max_params or 0
    smaller = [n for n in depths if sizes[n] < low]
    larger = [n for n in depths if sizes[n] > high]
    listing = ", ".join(f"--layers {n} has {sizes[n]:,}" for n in smaller[-1:] + larger[:1])
    raise ToolError(f"no depth has {low:,} to {high:,} parameters; the nearest: {listing}")


def _search(anatomy: Anatomy, selection: Selection, keep_vision: bool) -> Drop | Search:
    depth = anatomy.depth

    def allowed(drop: Drop) -> bool:
        size = anatomy.text_size(set(range(depth)) - set(drop))
        return selection.fits(size.parameters) and not _refusal(anatomy, drop, keep_vision)

    if selection.drop is not None and selection.drop >= depth:
        raise ToolError(f"--drop {selection.drop} leaves none of the model's {depth} layers")
    for count in range(depth) if selection.drop is None else [selection.drop]:
        if (example := next(filter(allowed, spans(depth, count)), None)) is not None:
            return Search(count, allowed, example) if count else ()
    # No cut will do. Asking for the plainest one gives the reason.
    if selection.drop is None:
        return _deepest_fitting_prefix(anatomy, selection, keep_vision)
    return spans(depth, selection.drop)[-1]


def _refusal(anatomy: Anatomy, drop: Sequence[int], keep_vision: bool) -> ToolError | None:
    try:
        cut_text_config(anatomy, sorted(set(range(anatomy.depth)) - set(drop)), keep_vision)
    except UnsupportedCutError as refusal:
        return refusal
    return None
