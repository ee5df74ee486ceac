"""The temporary space and the memory that scoring takes."""

from collections.abc import Sequence

from ckpt_prune.scoring.opening import loaded_task
from ckpt_prune.structure.anatomy import Anatomy
from ckpt_run.resources import Needs
from ckpt_run.running.footprint import Footprint, RowSizes
from ckpt_run.running.skeleton import Skeleton
from ckpt_run.running.states import WAVE_TOKENS
from ckpt_run.sampling.own_rows import OwnRows
from manifest_common import Row

# A repair and its judge keep the hidden states of up to so many depths at once.
_DEPTHS_KEPT = 6
# The regression's sums in float32, and their copy and its factor in float64.
_SQUARES_HELD = 6


def ranking_needs(anatomy: Anatomy, rows: Sequence[Row], device: str) -> Needs:
    return _ranking(_footprint(anatomy), RowSizes.of(rows), device)


def scoring_needs(
    anatomy: Anatomy,
    rows: Sequence[Row],
    own: OwnRows | None,
    data: Sequence[Row] | None,
    repair: bool,
    device: str,
) -> Needs:
    """Of choosing, repairing and measuring a cut."""
    model, sizes, sampling = _footprint(anatomy), RowSizes.of(rows), Needs()
    if own:
        sizes, sampling = sizes + own.sizes, own.needs(device, beside_output=False)
    ranking = _ranking(model, sizes, device)
    memory = ranking.memory_bytes + model.compared_logits
    if repair:
        memory += _SQUARES_HELD * model.largest_square + model.largest_block
    trying = Needs(0, _DEPTHS_KEPT * model.states(sizes.tokens), memory)
    return sampling.then(ranking).then(trying).then(model.comparing(sizes + RowSizes.of(data)))


def _footprint(anatomy: Anatomy) -> Footprint:
    return Footprint(Skeleton.of(anatomy.checkpoint, loaded_task(anatomy)))


def _ranking(model: Footprint, rows: RowSizes, device: str) -> Needs:
    """Each layer's output for one wave of rows waits on disk."""
    wave = RowSizes(min(rows.tokens, max(WAVE_TOKENS, rows.longest)), rows.longest)
    states = model.states(wave.tokens)
    recorded = model.recorded(rows if model.shares_keys else wave)
    memory = model.loaded(keep=device != "cpu") + model.one_batch(rows) + recorded + 4 * states
    return Needs(0, (model.depth + 1) * states, memory)
