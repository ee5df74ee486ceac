"""`score`: how much each layer changes the hidden state."""

from dataclasses import dataclass

from ckpt_prune.commands.pruning import open_prunable
from ckpt_prune.scoring.calibration import count_tokens, plan_own_rows, usable_rows
from ckpt_run.options import check_samples
from manifest_common.artifacts.inputs import one_stdin
from manifest_common.artifacts.rows import read_rows
from manifest_common.disk.files import StrPath


@dataclass(frozen=True)
class LayerScore:
    """`influence` is the mean cosine distance from input to output. Rank 1 has the least."""

    index: int
    type: str
    influence: float
    rank: int


@dataclass(frozen=True)
class SpanScore:
    """Of all runs of `length` layers, the one with the least influence as a whole."""

    length: int
    first: int
    influence: float


@dataclass(frozen=True)
class Scores:
    tokens: int
    layers: list[LayerScore]
    spans: list[SpanScore]


def score(
    model: StrPath,
    calib: StrPath | None = None,
    *,
    samples: int | None = None,
    revision: str | None = None,
    device: str = "cpu",
    dtype: str = "float32",
) -> Scores:
    """Run the model on `calib` and on its own rows, and score its layers. Needs `[score]`."""
    one_stdin(model, calib)
    check_samples(samples, calib)
    anatomy = open_prunable(model, revision)
    rows = [] if calib is None else usable_rows(anatomy, read_rows(calib))
    if own := plan_own_rows(anatomy, samples, calib is not None):
        rows += usable_rows(anatomy, own.write(device))

    from ckpt_prune.scoring.influence import boundary_distances
    from ckpt_prune.scoring.needs import ranking_needs
    from ckpt_prune.scoring.opening import open_stack

    ranking_needs(anatomy, rows, device).require(None, "use shorter rows")
    distances = boundary_distances(open_stack(anatomy, device, dtype), rows, anatomy.is_generative)
    depth = anatomy.depth
    ranked = sorted(range(depth), key=lambda i: distances[i][i + 1])
    spans = []
    for length in range(2, depth // 2 + 1):
        influence, first = min((distances[i][i + length], i) for i in range(depth - length + 1))
        spans.append(SpanScore(length, first, round(influence, 6)))
    layers = [
        LayerScore(i, anatomy.types[i], round(distances[i][i + 1], 6), ranked.index(i) + 1)
        for i in range(depth)
    ]
    return Scores(count_tokens(rows), layers, spans)
