"""Measure how far a quantized model's outputs are from its source's."""

import math
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from manifest_common import (
    Check,
    Checkpoint,
    ToolError,
    UsageError,
    console,
    open_checkpoint,
    read_rows,
)
from manifest_common.files import StrPath
from manifest_common.inputs import one_stdin
from manifest_common.rows import Rows

if TYPE_CHECKING:
    import torch

    from torchao_ckpt.batches import Batch

# Logits are [tokens, vocabulary] floats, so batches are small and are scored in smaller pieces.
_BATCH_TOKENS = 512
_SCORED_TOKENS = 64


@dataclass(frozen=True)
class Fidelity:
    """A causal LM gets the four token measures; an encoder gets `cosine`."""

    rows: int
    tokens: int
    kl: float | None = None
    top1: float | None = None
    perplexity: float | None = None
    reference_perplexity: float | None = None
    cosine: float | None = None

    def to_dict(self) -> dict[str, float]:
        return {key: value for key, value in asdict(self).items() if value is not None}

    def checks(self, max_kl: float | None) -> list[Check]:
        if max_kl is None:
            return []
        if self.kl is None:
            raise UsageError(_NO_KL)
        return [Check.at_most("kl", self.kl, max_kl)]


_NO_KL = "--max-kl needs a causal language model; an encoder is measured by cosine"


def compare_checkpoints(
    model: StrPath,
    quantized: StrPath,
    data: StrPath,
    *,
    device: str = "cpu",
    revision: str | None = None,
) -> Fidelity:
    """Run both checkpoints in float32 on the rows in `data`. `revision` is that of `model`."""
    one_stdin(model, quantized, data)
    rows = read_rows(data, "evaluation")
    reference, candidate = open_checkpoint(model, revision), open_checkpoint(quantized)
    from torchao_ckpt.devices import find_device

    return measure(reference, candidate, rows, find_device(device))


def _is_causal(model: Any) -> bool:
    return bool(model.can_generate())


def require_language_model(model: Any) -> None:
    if not _is_causal(model):
        raise UsageError(_NO_KL)


def measure(
    reference: Checkpoint, candidate: Checkpoint, rows: Rows, device: "torch.device"
) -> Fidelity:
    import torch

    from torchao_ckpt.batches import make_batches, require_rows_fit
    from torchao_ckpt.loading import build_model

    models = [
        build_model(checkpoint, device, torch.float32) for checkpoint in (reference, candidate)
    ]
    kinds = {
        (_is_causal(m), getattr(m.config.get_text_config(), "vocab_size", None)) for m in models
    }
    if len(kinds) > 1:
        raise ToolError(
            f"{reference.source.name} and {candidate.source.name} are different kinds of model, "
            "or differ in vocabulary size"
        )
    for checkpoint, model in zip((reference, candidate), models, strict=True):
        require_rows_fit(rows, checkpoint, model)
    batches = make_batches(rows, _BATCH_TOKENS, device, models[0])
    tokens = sum(batch["input_ids"].numel() for batch in batches)
    causal = _is_causal(models[0])
    score = _token_sums if causal else _cosine_sum
    with torch.no_grad():
        scores = [score(models, batch) for batch in console.track(batches, "Comparing")]
    sums = [math.fsum(column) for column in zip(*scores, strict=True)]
    if not causal:
        return Fidelity(len(rows), tokens, cosine=_figure(sums[0] / len(rows)))
    kl, agreed, *losses = sums
    predicted = tokens - len(rows)
    theirs, ours = (_figure(math.exp(loss / predicted)) if predicted else None for loss in losses)
    return Fidelity(len(rows), tokens, _figure(kl / tokens), _figure(agreed / tokens), ours, theirs)


def _figure(value: float) -> float:
    """Five significant digits: the rest changes with the order of summation."""
    return float(f"{value:.5g}")


def _token_sums(models: list[Any], batch: "Batch") -> list[float]:
    """KL(reference ‖ candidate), top-1 matches, and each model's next-token loss, all summed."""
    import torch
    from torch.nn import functional

    ignored = -100
    following = functional.pad(batch["input_ids"][:, 1:], (0, 1), value=ignored).flatten()
    logits = [model(**batch, use_cache=False).logits.flatten(0, 1) for model in models]
    sums = torch.zeros(4, dtype=torch.float64)
    for *pair, targets in zip(
        *(t.split(_SCORED_TOKENS) for t in (*logits, following)), strict=True
    ):
        p, q = (piece.float().log_softmax(dim=1) for piece in pair)
        figures = [
            (p.exp() * (p - q)).sum(),
            (p.argmax(dim=1) == q.argmax(dim=1)).sum().float(),
            *(
                functional.nll_loss(r, targets, ignore_index=ignored, reduction="sum")
                for r in (p, q)
            ),
        ]
        sums += torch.stack(figures).cpu()
    return [float(total) for total in sums]


def _cosine_sum(models: list[Any], batch: "Batch") -> list[float]:
    """The cosines of the mean-pooled last hidden states, summed."""
    from torch.nn import functional

    first, second = (model.base_model(**batch).last_hidden_state.mean(dim=1) for model in models)
    return [float(functional.cosine_similarity(first, second).sum())]
