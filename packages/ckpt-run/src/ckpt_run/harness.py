"""Models for lm-evaluation-harness. Importing this registers `checkpoint` with it."""

import sys
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import lm_eval.models  # noqa: F401  (its own models register only while no other has)
import numpy as np
import torch
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import model_registry
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from ckpt_run.model import facts
from ckpt_run.model.opening import open_model
from ckpt_run.running.following import (
    NO_TOKEN,
    Session,
    greedy,
    logits_from,
    sharing_order,
    top_choices,
)
from ckpt_run.running.loading import StreamedModel
from ckpt_run.running.session import CheckpointSession
from ckpt_run.tokenizer.chat import PROBE, load_template
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common import ToolError, UsageError
from manifest_common.terminal import console

_LENGTH_IF_UNSTATED = 2048
_HARNESS_DEVICE = "cuda:0"  # what its command line asks for unless told
_BATCHING = {"batch_size", "max_batch_size"}
_ONLY_FOR_SAMPLING = {"do_sample", "temperature", "top_k", "top_p", "min_p"}
_NOT_FINITE = "the model computes NaN or infinity"


def usable_device(device: str) -> str:
    return "cpu" if device == _HARNESS_DEVICE and not torch.cuda.is_available() else device


class SessionLM(TemplateLM):  # type: ignore[misc]
    """One text at a time, in an order in which shared starts are run once.

    The arguments mean what they do for the harness's `hf` model.
    """

    def __init__(
        self,
        session: Session,
        tokenizer: ModelTokenizer,
        max_length: int | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | None = None,
        **others: Any,
    ) -> None:
        super().__init__()
        if unknown := sorted(others.keys() - _BATCHING):
            raise UsageError(f"this model takes no {unknown[0]} in --model_args")
        if max_length is not None and not (isinstance(max_length, int) and max_length > 1):
            raise UsageError("max_length in --model_args must be a number of tokens, from 2")
        self._session, self._tokenizer = session, tokenizer
        self._thinking, self._thought_end = enable_thinking, think_end_token
        self._template = load_template(tokenizer)
        self._stops = tokenizer.special_ids(tokenizer.vocab_size).eos
        self.max_length = min(max_length or session.context, session.context)

    @property
    def eot_token_id(self) -> int:
        named = self._tokenizer.token_id("eos")
        if named is None and not self._stops:
            raise ToolError(f"{self._tokenizer.source.name} names no end-of-text token")
        return self._stops[0] if named is None else named

    @property
    def prefix_token_id(self) -> int:
        opening = self._tokenizer.token_id("bos")
        return self.eot_token_id if opening is None else opening

    @property
    def tokenizer_name(self) -> str:
        return self._tokenizer.fingerprint.replace(":", "-")

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise UsageError("--apply_chat_template takes no name here: the default one is used")
        return self._template.source if chat_template and self._template else None

    def apply_chat_template(
        self, chat_history: Sequence[Mapping[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Without a generation prompt, the last message is left open to be continued."""
        if self._template is None:
            raise UsageError(f"{self._tokenizer.source.name} has no chat template to apply")
        if add_generation_prompt:
            return self._template.text(chat_history, True, thinking=self._thinking)
        *earlier, last = chat_history
        chat = [*earlier, {**last, "content": last["content"] + PROBE}]
        return self._template.text(chat, thinking=self._thinking).rpartition(PROBE)[0]

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is None:  # a rendered chat has its own
            opening = self._tokenizer.decode([self.prefix_token_id])
            add_special_tokens = not string.startswith(opening)
        encoding = self._tokenizer.backend.encode(string, add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        def text(number: int) -> list[int]:
            _, context, continuation = requests[number]
            return (context + continuation)[-self.max_length - 1 :]

        results = {}
        for number, lasting in console.track(sharing_order(len(requests), text), "Scoring"):
            key, _context, continuation = requests[number]
            results[number] = self._score(text(number), len(continuation), lasting)
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, results[number])
        return [results[number] for number in range(len(requests))]

    def _score(self, ids: list[int], count: int, lasting: int) -> tuple[float, bool]:
        """The log probability of the last `count` tokens, and whether each is the top choice."""
        if not 0 < count < len(ids):
            raise ToolError(
                f"a continuation of {count:,} tokens cannot be scored; it must have from 1 to "
                f"{self.max_length:,}, after some context"
            )
        wanted, total = ids[-count:], 0.0
        choices: list[int] = []
        for slab in logits_from(self._session, ids[:-1], len(ids) - count - 1, lasting):
            scores = torch.from_numpy(np.array(slab, np.float32)).log_softmax(-1)
            targets = wanted[len(choices) : len(choices) + len(slab)]
            total += scores[range(len(slab)), targets].double().sum().item()
            choices += top_choices(slab)
        if NO_TOKEN in choices:
            raise ToolError(_NOT_FINITE)
        return total, choices == wanted

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        totals = []
        for request in console.track(requests, "Scoring texts"):
            ids = self.tok_encode(request.args[0])
            windows = get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)
            pairs = map(make_disjoint_window, windows)
            totals.append(sum(self._score(seen + new, len(new), 0)[0] for seen, new in pairs))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
        return totals

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        settings = [self._settings(request.args[1]) for request in requests]

        def prompt(number: int) -> list[int]:
            room = self.max_length - settings[number][0]
            return self.tok_encode(requests[number].args[0])[-room:] or [self.prefix_token_id]

        texts = {}
        for number, lasting in console.track(sharing_order(len(requests), prompt), "Generating"):
            texts[number] = self._generate(prompt(number), lasting, *settings[number])
            self.cache_hook.add_partial("generate_until", requests[number].args, texts[number])
        return [texts[number] for number in range(len(requests))]

    def _settings(self, given: dict[str, Any]) -> tuple[int, list[str]]:
        """The most tokens to generate, and the texts that end them."""
        settings = dict(normalize_gen_kwargs(given))
        most, until = settings.pop("max_gen_toks"), settings.pop("until")
        if settings["do_sample"]:
            raise UsageError("this model decodes greedily; add --gen_kwargs do_sample=False")
        if unknown := sorted(settings.keys() - _ONLY_FOR_SAMPLING):
            raise UsageError(f"this model decodes greedily, and cannot apply {unknown[0]}")
        if most >= self.max_length:
            raise UsageError(
                f"the task generates up to {most:,} tokens, which leaves no room for a prompt in "
                f"{self.max_length:,}; lower it with --gen_kwargs max_gen_toks=N"
            )
        return most, list(filter(None, until))

    def _generate(self, prompt: list[int], lasting: int, most: int, until: list[str]) -> str:
        ids: list[int] = []
        for token in islice(greedy(self._session, prompt, lasting), most):
            if token == NO_TOKEN:
                raise ToolError(_NOT_FINITE)
            if token in self._stops:
                break
            ids.append(token)
            text = self._tokenizer.decode(ids)
            if self._thought_end:  # a thought may hold anything
                text = text.partition(self._thought_end)[2].lstrip()
            if any(ending in text for ending in until):
                break
        text = self._tokenizer.backend.decode(ids, skip_special_tokens=True)
        return str(postprocess_generated_text(text, until, self._thought_end))


class CheckpointLM(SessionLM):
    """A plain or quantized checkpoint, in float32 and a block at a time."""

    def __init__(
        self, pretrained: str = "", revision: str | None = None, device: str = "cpu", **options: Any
    ) -> None:
        if not pretrained:
            raise UsageError("name the checkpoint: --model_args pretrained=MODEL")
        checkpoint = open_model(str(pretrained), revision)
        streamed = StreamedModel(checkpoint, usable_device(device))
        if not streamed.model.can_generate() or streamed.model.config.is_encoder_decoder:
            raise ToolError(f"{checkpoint.source.name} is not a causal language model")
        if facts.positions(checkpoint.require_config()) is None:
            options.setdefault("max_length", _LENGTH_IF_UNSTATED)
        super().__init__(CheckpointSession(streamed), ModelTokenizer(checkpoint.source), **options)


model_registry.register("checkpoint")(CheckpointLM)


def run_harness(arguments: Sequence[str]) -> None:
    """Its own command line, which has no way to load a model from another package."""
    before, sys.argv = sys.argv, ["lm-eval", *arguments]
    try:
        cli_evaluate()
    except ValueError as error:  # as it refuses an unknown task or model
        raise ToolError(f"lm-eval: {error}") from error
    finally:
        sys.argv = before
