"""Choose each next token as transformers would, under the model's settings and the caller's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coreml_export_llm.options import DEFAULT_NEW_TOKENS, Sampling
from coreml_export_llm.source.decoding import Settings
from manifest_common import ToolError, UsageError

# transformers' name for a logits processor, and its arguments.
_Step = tuple[str, tuple[Any, ...]]
# The settings that narrow a sample, in the order in which they apply.
_WARPERS = {
    "top_h": "TopHLogitsWarper",
    "top_k": "TopKLogitsWarper",
    "top_p": "TopPLogitsWarper",
    "min_p": "MinPLogitsWarper",
    "typical_p": "TypicalLogitsWarper",
    "epsilon_cutoff": "EpsilonLogitsWarper",
    "eta_cutoff": "EtaLogitsWarper",
}


class Chooser:
    """For one answer to ``prompt``, of at most ``new_tokens``. Temperature 0 is greedy.

    ``usual`` is that limit where neither the model nor the caller sets one.
    """

    def __init__(
        self,
        model: Settings,
        asked: Sampling,
        prompt: list[int],
        eos: list[int],
        usual: int = DEFAULT_NEW_TOKENS,
    ) -> None:
        settings = {**model, **{k: v for k, v in vars(asked).items() if v is not None}}
        samples = asked.temperature is not None or model.get("do_sample")
        self._temperature = settings.get("temperature", 1) if samples else 0
        if not self._temperature and (asked.top_k, asked.top_p, asked.seed) != (None,) * 3:
            raise UsageError("--top-k, --top-p and --seed need a --temperature above 0")
        most = settings.get("max_length", len(prompt) + usual)
        self.new_tokens: int = settings.get("max_new_tokens", most - len(prompt))
        if self.new_tokens < 1:
            raise ToolError(
                f"the prompt's {len(prompt)} tokens fill the model's max_length of {most}; "
                "pass --max-new-tokens"
            )
        if not settings.get("top_k"):
            settings.pop("top_k", None)
        narrowing = [(name, (settings[key],)) for key, name in _WARPERS.items() if key in settings]
        self._adjust = _chain(list(_adjustments(settings, prompt, eos, self.new_tokens)))
        self._narrow = _chain(narrowing if self._temperature else [])
        self._random = np.random.default_rng(asked.seed or 0)

    def pick(self, ids: list[int], logits: NDArray[Any]) -> int:
        """The token that follows ``ids``, which start with the prompt."""
        scores = self._adjust(ids, logits.astype(np.float32))
        if not np.isfinite(scores.max()):
            raise ToolError("the bundle's decoding settings leave no token to choose")
        if not self._temperature:
            return int(scores.argmax())
        with np.errstate(over="ignore"):
            scores = (scores.astype(np.float64) - scores.max()) / self._temperature
        scores = self._narrow(ids, scores)
        order = np.argsort(-scores, kind="stable")
        weights = np.exp(scores[order] - scores.max())
        return int(self._random.choice(order, p=weights / weights.sum()))


def _adjustments(s: Settings, prompt: list[int], eos: list[int], new: int) -> Iterator[_Step]:
    """What applies to greedy decoding too, in transformers' order."""
    start = len(prompt)
    if biases := s.get("sequence_bias"):
        yield "SequenceBiasLogitsProcessor", ({tuple(ids): float(b) for ids, b in biases},)
    if penalty := s.get("encoder_repetition_penalty"):
        yield "EncoderRepetitionPenaltyLogitsProcessor", (float(penalty), _batch(prompt))
    if penalty := s.get("repetition_penalty"):
        yield "RepetitionPenaltyLogitsProcessor", (float(penalty),)
    if 0 < (size := s.get("no_repeat_ngram_size", 0)) <= start + new:
        yield "NoRepeatNGramLogitsProcessor", (size,)
    if 0 < (size := s.get("encoder_no_repeat_ngram_size", 0)) <= start:
        yield "EncoderNoRepeatNGramLogitsProcessor", (size, _batch(prompt))
    if words := [w for w in s.get("bad_words_ids", ()) if len(w) > 1 or w[0] not in eos]:
        yield "NoBadWordsLogitsProcessor", (words,)
    least = start + s["min_new_tokens"] if "min_new_tokens" in s else s.get("min_length", 0)
    if eos and least > start:
        yield "MinLengthLogitsProcessor", (least, eos)
    if "forced_bos_token_id" in s:
        yield "ForcedBOSTokenLogitsProcessor", (s["forced_bos_token_id"],)
    if "forced_eos_token_id" in s:
        yield "ForcedEOSTokenLogitsProcessor", (start + new, s["forced_eos_token_id"])
    if eos and (decay := s.get("exponential_decay_length_penalty")):
        yield "ExponentialDecayLengthPenalty", ((decay[0], float(decay[1])), eos, start)
    if tokens := s.get("suppress_tokens"):
        yield "SuppressTokensLogitsProcessor", (tokens,)
    if tokens := s.get("begin_suppress_tokens"):
        forced = start == 1 and "forced_bos_token_id" in s
        yield "SuppressTokensAtBeginLogitsProcessor", (tokens, start + forced)


def _batch(values: Any) -> Any:
    import torch

    return torch.as_tensor(values)[None]


def _chain(steps: list[_Step]) -> Callable[[list[int], NDArray[Any]], NDArray[Any]]:
    if not steps:  # which spares most models the import
        return lambda _, scores: scores
    import transformers

    chain = transformers.LogitsProcessorList(getattr(transformers, n)(*args) for n, args in steps)
    return lambda ids, scores: chain(_batch(ids), _batch(scores))[0].numpy()
