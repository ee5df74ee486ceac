"""Measure how far a quantized model's outputs are from its source's."""

import math
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from manifest_common import Check, Checkpoint, ToolError, UsageError, open_checkpoint, read_rows
from manifest_common.artifacts.inputs import one_stdin
from manifest_common.artifacts.rows import Rows
from manifest_common.disk.files import StrPath
from manifest_common.terminal import console

if TYPE_CHECKING:
    import torch

    from torchao_ckpt.streaming.batches import Batch

# Logits are [tokens, vocabulary] floats, so batches are small and are scored in smaller pieces.
_BATCH_TOKENS = 512
_SCORED_TOKENS = 64


@dataclass(frozen=True)
class Fidelity:
    """A causal LM gets no `cosine`. An encoder does, and `kl` and `top1` if it has a head."""

    rows: int
    tokens: int
    kl: float | None = None
    top1: float | None = None
    perplexity: float | None = None
    reference_perplexity: float | None = None
    cosine: float | None = None

    def to_dict(self) -> dict[str, float]:
        return {key: value for key, value in asdict(self).items() if value is not None}

    def checks(self, max_kl: float | None, min_cosine: float | None = None) -> list[Check]:
        checks = []
        if max_kl is not None:
            if self.kl is None:
                raise UsageError(_NO_KL)
            checks.append(Check.at_most("kl", self.kl, max_kl))
        if min_cosine is not None:
            if self.cosine is None:
                raise UsageError(_NO_COSINE)
            checks.append(Check.at_least("cosine", self.cosine, min_cosine))
        return checks


_NO_KL = "--max-kl needs a model that gives logits; use --min-cosine"
_NO_COSINE = "--min-cosine is for encoders; use --max-kl"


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
    from torchao_ckpt.numerics.devices import find_device

    return measure(reference, candidate, rows, find_device(device))


def _is_causal(model: Any) -> bool:
    return bool(model.can_generate())


def require_limits_apply(model: Any, max_kl: float | None, min_cosine: float | None) -> None:
    """Refuse, before the slow work, a limit on a figure that this model will not give."""
    if max_kl is not None and model.base_model is model and not _is_causal(model):
        raise UsageError(_NO_KL)
    if min_cosine is not None and _is_causal(model):
        raise UsageError(_NO_COSINE)


def measure(
    reference: Checkpoint, candidate: Checkpoint, rows: Rows, device: "torch.device"
) -> Fidelity:
    import torch

    from torchao_ckpt.in_memory.loading import build_model
    from torchao_ckpt.streaming.batches import make_batches, require_rows_fit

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
    causal = _is_causal(models[0])
    # A classifier with no pad token refuses more than one row at a time.
    alone = not causal and getattr(models[0].config, "pad_token_id", None) is None
    batches = make_batches(rows, 1 if alone else _BATCH_TOKENS, device, models[0])
    tokens = sum(batch["input_ids"].numel() for batch in batches)
    score = _token_sums if causal else _encoder_sums
    with torch.no_grad():
        scores = [score(models, batch) for batch in console.track(batches, "Comparing")]
    sums = [math.fsum(column) for column in zip(*scores, strict=True)]
    if not causal:
        cosine, count, *head = sums
        mean_kl, top1 = (_figure(total / count) if count else None for total in head)
        return Fidelity(len(rows), tokens, mean_kl, top1, cosine=_figure(cosine / len(rows)))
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


def _encoder_sums(models: list[Any], batch: "Batch") -> list[float]:
    """The cosines of mean-pooled hidden states; then the head's predictions, their KL, matches."""
    from torch.nn import functional

    first, second = (model.base_model(**batch).last_hidden_state.mean(dim=1) for model in models)
    cosine = float(functional.cosine_similarity(first, second).sum())
    heads = [model(**batch).get("logits") for model in models if model.base_model is not model]
    logits = [head.flatten(0, -2) for head in heads if head is not None]
    if len(logits) < 2 or logits[0].shape != logits[1].shape:
        return [cosine, 0, 0, 0]
    # A single logit, as a reranker gives, is the odds of yes against no.
    p, q = (functional.pad(x, (int(x.shape[1] == 1), 0)).log_softmax(dim=1) for x in logits)
    kl, agreed = (p.exp() * (p - q)).sum(), (p.argmax(dim=1) == q.argmax(dim=1)).sum()
    return [cosine, len(p), float(kl), float(agreed)]
