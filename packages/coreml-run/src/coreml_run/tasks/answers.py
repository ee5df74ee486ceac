"""An encoder's answer to one text or pair, in the terms of its task."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, tee
from typing import TYPE_CHECKING, Any

import numpy as np

from ckpt_run.measuring.ranking import SIMILARITIES
from ckpt_run.measuring.tags import read_tags
from coreml_run.engine.runner import Runner
from coreml_run.errors import PackageError, RunError
from coreml_run.feeding.outputs import row_vector
from coreml_run.feeding.session import run_calls, run_rows
from coreml_run.feeding.tokenizing import saved_prompts, text_encoder
from coreml_run.feeding.tokens import token_layout
from coreml_run.mlpackage import metadata
from coreml_run.mlpackage.graph import Array
from coreml_run.mlpackage.package import Package
from coreml_run.tasks import spans
from coreml_run.tasks.heads import distinct, read_head, similarity_of
from manifest_common import Row
from manifest_common.disk.files import StrPath
from manifest_common.errors import InputError, UsageError
from manifest_common.terminal.console import note

if TYPE_CHECKING:
    from ckpt_run.sources.texts import TextRecord
    from ckpt_run.tokenizer.texts import Framed, Token

Answer = dict[str, Any]

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "tanh": np.tanh,
}


class Answerer:
    """Making one checks the options. `prompts` names a saved prompt, or one for each of a pair."""

    def __init__(
        self,
        package: Package,
        function: str | None,
        tokenizer: StrPath | None,
        prompts: Sequence[str],
        top_k: int | None,
    ) -> None:
        self._package, self._top_k = package, top_k
        self._layout = token_layout(package, function)
        if self._layout.is_language_model:
            raise InputError(
                f"{package.name} is a language model, and only an encoder answers text; "
                "give it token rows, or run `coreml-export-llm generate`"
            )
        self.head, self.length = read_head(package, function), self._layout.context
        self._names = distinct(self.head.names)
        self._tags = read_tags(self.head.names)
        if top_k and (self.head.task != "classify" or len(self._names) < 2):
            raise UsageError(f"on text, --top-k is for classes, and {package.name} ranks none")
        self.encoder = text_encoder(package, tokenizer)
        self._prompts = self._chosen(prompts)
        self._similarity = similarity_of(package)
        self._activation = package.metadata.get(metadata.ACTIVATION)
        if self._activation not in (None, *_ACTIVATIONS):
            raise PackageError(f"{package.name} has the unknown activation {self._activation!r}")

    def _chosen(self, names: Sequence[str]) -> list[str]:
        saved, default = saved_prompts(self._package), self.encoder.settings.prompt
        listed = ", ".join(saved) or "no prompts"
        if unknown := [name for name in names if name not in (*saved, "none")]:
            raise UsageError(f"--prompt {unknown[0]}: {self._package.name} has {listed}")
        if len(names) > (2 if self.head.task == "embed" else 1):
            raise UsageError("--prompt takes one name, or two for the pairs of an embedder")
        if not (names or default) and any(saved.values()):
            note(f"no prompt is used; --prompt takes {listed}")
        return [saved.get(name, "") for name in names] or [default]

    def as_taken(self, record: TextRecord) -> TextRecord:
        """The record with the texts that this model reads, or an error if it has none such."""
        task, texts = self.head.task, record.texts
        # An answer's place counts in the context alone, and a score needs two sides.
        if record.pair and (task == "answer" or (task == "embed" and len(texts) == 1)):
            record = replace(record, texts=record.pair, joined=False)
        problem = None
        if len(record.texts) == 1 and task == "answer":
            problem = (
                "this model needs a question and its context: give --text and --text-pair, "
                "or a file with the columns `question` and `context`"
            )
        elif len(self._prompts) == 2 and not record.pair:
            problem = "--prompt names two prompts, and this is no pair"
        elif len(record.texts) == 2 and task == "classify-tokens":
            problem = "this model labels the tokens of one text; give --text-column one"
        if problem:
            raise InputError(f"{record.where}: {problem}")
        return record

    def answers(self, model: Runner, records: Iterable[TextRecord]) -> Iterator[Answer]:
        """Every answer has `cut`. One to a text that gives no token at all has nothing else."""
        if self.head.task == "answer":
            return (self._span(model, *record.texts) for record in records)
        if self.head.task == "classify-tokens":
            return self._tagged_texts(model, records)
        ahead, framed = tee(map(self._framed, records))
        outputs = run_rows(model, chain.from_iterable(map(_rows_to_run, ahead)))
        return (self._whole(model, each, outputs) for each in framed)

    def _whole(self, model: Runner, framed: list[Framed], made: Iterator[dict[str, Any]]) -> Answer:
        """The answer to one record, whose rows' outputs come next in `made`."""
        task, cut = self.head.task, {"cut": any(each.cut for each in framed)}
        if not (outputs := [next(made) for _ in _rows_to_run(framed)]):
            return cut
        if task not in ("embed", "classify"):
            return outputs[0] | cut
        name = self.head.output
        vectors = [_finite(row_vector(model.function, name, each[name])) for each in outputs]
        if task == "classify":
            return self._classes(vectors[0]) | cut
        if len(vectors) == 2:
            first, second = (vector[None].astype(np.float64) for vector in vectors)
            return {"score": SIMILARITIES[self._similarity](first, second).item()} | cut
        return {"embedding": vectors[0]} | cut

    def _framed(self, record: TextRecord) -> list[Framed]:
        """One row, or one for each text of an embedder's pair."""
        texts, encode = record.texts, self.encoder.encode
        if self.head.task == "embed" and record.pair:
            first, second = texts
            return [
                encode([first], self.length, self._prompts[0]),
                encode([second], self.length, self._prompts[-1]),
            ]
        if record.joined and len(texts) == 2 and not self.encoder.tokenizer.pair.specials[1]:
            texts = texts[0] + "\n\n", texts[1]
        return [encode(texts, self.length, self._prompts[0])]

    def _run(self, model: Runner, row: Row) -> dict[str, Any]:
        return run_calls(model, self._layout.calls(row), model.make_state())

    def _scores(self, logits: Array) -> Array:
        if self._activation:
            return _ACTIVATIONS[self._activation](logits)
        if self.head.multi_label:
            return _ACTIVATIONS["sigmoid"](logits)
        return logits if self.head.regression or len(logits) == 1 else _softmax(logits)

    def _classes(self, logits: Array) -> Answer:
        scores = self._scores(logits)
        if len(logits) == 1 and not self.head.multi_label:
            return {"score": float(scores[0])}
        order = np.argsort(-logits, kind="stable")
        if self.head.regression:
            order = np.arange(len(logits))
        ranked = {"scores": {self._names[i]: float(scores[i]) for i in order[: self._top_k]}}
        if self.head.regression:
            return ranked
        if self.head.multi_label:
            return {"labels": [self._names[i] for i in order if logits[i] > 0]} | ranked
        return {"label": self._names[order[0]], "score": float(scores[order[0]])} | ranked

    def _tagged_texts(self, model: Runner, records: Iterable[TextRecord]) -> Iterator[Answer]:
        encoder = self.encoder
        tokenized = ((r, encoder.all_tokens(r.texts[0], self._prompts[0])) for r in records)
        ahead, read = tee(
            (record, tokens, list(encoder.windows(tokens, self.length)))
            for record, tokens in tokenized
        )
        outputs = run_rows(model, (row for *_, windows in ahead for row, _ in windows))
        for record, tokens, windows in read:
            text = record.texts[0]
            logits = [_finite(next(outputs)[self.head.output])[kept] for _, kept in windows]
            # Places count in a text that the file does not hold as such.
            yield self._tagged(text, tokens, logits) | ({"text": text} if record.joined else {})

    def _tagged(self, text: str, tokens: list[Token], logits: list[Array]) -> Answer:
        encoder = self.encoder
        if not logits:
            return {"entities": [], "tokens": [], "cut": False}
        scores = _softmax(np.concatenate(logits))
        labelled = spans.labelled_tokens(text, tokens, scores, self.head.names)
        pieces = [encoder.tokenizer.backend.id_to_token(token.id) or "" for token in tokens]
        words = spans.labelled_words(text, labelled, pieces)
        return {
            "entities": spans.entities(text, words, self._tags),
            "tokens": [token for token in labelled if token["text"]],
            "cut": False,
        }

    def _span(self, model: Runner, question: str, context: str) -> Answer:
        """A context that does not fit is read in windows that overlap by half."""
        from ckpt_run.tokenizer.texts import window_starts

        encoder = self.encoder
        asked, tokens = encoder.tokens(question, self._prompts[0]), encoder.all_tokens(context, "")
        room = self.length - encoder.tokenizer.pair.size
        kept = asked[: max(room // 2, room - len(tokens))]
        size = max(room - len(kept), 1)
        best, found, none = -np.inf, spans.place(context, 0, 0) | {"score": 0.0}, 1.0
        for at in window_starts(len(tokens), size):
            window = tokens[at : at + size]
            framed = encoder.frame([kept, window])
            outputs = self._run(model, framed.row)
            # As in transformers, the row's first token stands for no answer.
            places = [0, *range(framed.starts[1], framed.starts[1] + len(window))]
            starts, ends = (_finite(outputs[name])[places] for name in metadata.ANSWER_OUTPUTS)
            first, last = spans.best_span(starts[1:], ends[1:])
            chances = _softmax(starts), _softmax(ends)
            none = min(none, float(chances[0][0] * chances[1][0]))
            if (logit := starts[first + 1] + ends[last + 1]) > best:
                best = logit
                found = spans.whole_words(context, window[first].start, window[last].end)
                found["score"] = float(chances[0][first + 1] * chances[1][last + 1])
        cut = len(kept) < len(asked) or not encoder.reads_all(question)
        return {"answer": found.pop("text"), **found, "no_answer_score": none, "cut": cut}


def _rows_to_run(framed: list[Framed]) -> list[Row]:
    rows = [each.row for each in framed]
    return rows if all(row.input_ids for row in rows) else []


def _finite(values: Array) -> Array:
    if not np.isfinite(values).all():
        raise RunError("the package gives NaN or infinity; `coreml-run compare` finds the op")
    return values


def _softmax(logits: Array) -> Array:
    weights = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True))
