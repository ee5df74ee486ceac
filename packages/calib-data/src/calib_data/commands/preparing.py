"""The whole path from sources to rows: read, sample, tokenize, shape."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, cast

from calib_data.options import Data, Options, Source, as_sources
from calib_data.rows import shaping
from calib_data.rows.calibration_set import CalibrationSet
from calib_data.rows.shaping import Shaped
from calib_data.selection.exclusion import Exclusions, subjects
from calib_data.selection.packing import Packer
from calib_data.selection.sampling import Draw, Sampler
from calib_data.selection.scanning import Entry, read_entries
from calib_data.selection.screening import ChatScreen, TokenScreen
from calib_data.selection.searching import splitter_for
from calib_data.tally import NO_ANSWER, Tally, counted
from calib_data.tokens.chat_template import ChatRenderer
from calib_data.tokens.encoding import Encoder
from ckpt_run.model.text_settings import default_length, tokenizer_source
from ckpt_run.records.chats import Chat, Message
from ckpt_run.row_marks import MARKS, marks_from_counts
from ckpt_run.sources.beir import open_sources
from ckpt_run.sources.resolving import open_source
from ckpt_run.tokenizer.loading import ModelTokenizer
from ckpt_run.tokenizer.plain_text import plain_text_settings
from ckpt_run.tokenizer.settings import set_lowercase
from manifest_common import ToolError, UsageError
from manifest_common.artifacts import inputs
from manifest_common.disk.files import StrPath
from manifest_common.manifest import Input
from manifest_common.model.source import locate_model
from manifest_common.terminal import console

MAX_SEQ_LEN = 1 << 24
_SECOND_LOOK = 64  # more records, so that a small and unlucky sample does not speak for all


def prepare(
    data: Data, tokenizer: StrPath, *, revision: str | None = None, **options: Any
) -> CalibrationSet:
    """Build a calibration set in memory. `options` are the fields of `Options`.

    `data` is a `Path`, a `Source`, a list of those, or any iterable of records.
    """
    return Job(data, tokenizer, revision, Options(**options)).run()


def conversations(data: Data, batch_size: int = 1, **options: Any) -> Iterator[list[list[Message]]]:
    """Sample conversations, untokenized, in batches for a processor's `apply_chat_template`.

    Content is always a list of typed parts, media included, and plain text becomes a user turn.
    Of `Options`, those that read and select apply.
    """
    for name in (
        "holdout",
        "label_column",
        "search",
        "query_prompt",
        "passage_prompt",
        "min_length",
        "seq_len",
        "pack",
        "pad",
        "padding_side",
        "chat_template",
    ):
        if name in options:
            raise UsageError(f"{name} applies to tokenized rows; use prepare()")
    if batch_size < 1:
        raise UsageError("batch_size must be at least 1")
    asked = Options(**options)
    settings = dataclasses.replace(asked, as_chat=True)
    given, tally = as_sources(data), Tally(settings.skip_invalid)
    sources = [open_source(source.data, settings) for source in given]
    any_id, wanted = 2**31, settings.wanted_rows
    exclusions = Exclusions(settings, can_chat=True, vocab_size=any_id)
    screen = ChatScreen(exclusions, tally)
    sampler = Sampler(settings, _weights(given, settings), screen, tally, wanted)
    sampler.fill(read_entries(sources, settings, tally, can_chat=True, vocab_size=any_id))
    chosen = sampler.drain(iter) if wanted is None else _entries(sampler.draw(wanted))
    _require_rows(len(chosen), wanted, "--samples", settings, tally)
    asked.require_applied(tally.applied | exclusions.applied)
    tally.report(Counter())
    chosen = shaping.ordered(chosen, settings, lambda e: e, lambda e: e.record.size)
    chats = [[_with_parts(m) for m in cast(Chat, e.record.content).messages] for e in chosen]
    return (chats[start : start + batch_size] for start in range(0, len(chats), batch_size))


def _with_parts(message: Message) -> Message:
    content = message["content"]
    return (
        message | {"content": [{"type": "text", "text": content}]}
        if isinstance(content, str)
        else message
    )


class Job:
    """Creating a job checks all that can be checked without reading the data."""

    def __init__(self, data: Data, model: StrPath, revision: str | None, options: Options) -> None:
        given = as_sources(data)
        inputs.one_stdin(model, *(source.data for source in given), *options.exclude)
        self.options, self._tally = options, Tally(options.skip_invalid)
        self.weights = _weights(given, options)
        self.sources = open_sources([source.data for source in given], options)
        if self.weights and len(self.weights) != len(self.sources):
            raise UsageError("--weights takes BEIR's files as one source; give their folder")
        self.tokenizer = ModelTokenizer(tokenizer_source(locate_model(model, revision)))
        self._text_settings = plain_text_settings(self.tokenizer)
        if self._text_settings.lower_case:
            set_lowercase(self.tokenizer.backend, True)
        self._renderer = ChatRenderer(self.tokenizer, options.chat_template)
        if options.as_chat and not self._renderer.available:
            raise ToolError(
                f"--as-chat needs a chat template, and {self.tokenizer.source.name} has none; "
                "use the model's instruct tokenizer or --chat-template"
            )
        self._splitter = splitter_for(self.tokenizer.source, options)
        # A text that is neither query nor passage gets the first prompt that is given.
        prompts = options.query_prompt, options.passage_prompt, self._text_settings.prompt
        self._prompt = next(prompt for prompt in prompts if prompt is not None)
        self.seq_len = self._seq_len()
        self._packer = Packer(self.tokenizer, options, self.seq_len) if options.pack else None

    def _seq_len(self) -> int:
        asked, limit = self.options.seq_len, self.tokenizer.position_limit or MAX_SEQ_LEN
        if asked and asked > limit:
            if self.options.pack:
                raise UsageError(f"--pack cannot fill --seq-len {asked}: the model takes {limit}")
            self._tally.warn(f"--seq-len {asked} is past the model's positions; using {limit}")
        seq_len = min(asked or default_length(self.tokenizer.source), limit)
        specials = self.tokenizer.single.size
        if seq_len <= specials:
            raise UsageError(f"--seq-len {seq_len} leaves no room beside {specials} special tokens")
        return seq_len

    def run(self) -> CalibrationSet:
        options, tally, tokenizer = self.options, self._tally, self.tokenizer
        self._exclusions = Exclusions(
            options,
            can_chat=self._renderer.available,
            vocab_size=tokenizer.vocab_size,
            searches=self._splitter is not None,
        )
        # Any other separator takes the place of a line's break.
        breaks = options.pack and options.separator in (None, "\n")
        length = None if options.pack else self.seq_len
        wanted = options.wanted_rows
        encoder = Encoder(tokenizer, self._renderer, length, self._prompt, breaks, wanted is None)
        screen = TokenScreen(encoder, self._packer, self._exclusions, options, tally)
        per_row = self._packer.capacity if self._packer else 1
        demand = None if wanted is None else (wanted + options.holdout) * per_row
        sampler = Sampler(options, self.weights, screen, tally, demand)
        entries = read_entries(
            self.sources,
            options,
            tally,
            can_chat=self._renderer.available,
            vocab_size=tokenizer.vocab_size,
            splitter=self._splitter,
        )
        sampler.fill(console.track(entries, "Reading"))
        if sampler.pools:
            options.require_applied(tally.applied | self._exclusions.applied)

        if wanted is None:
            held = self._shape(sampler.draw(options.holdout * per_row, leave_one=True))
            self._keep_apart(held, sampler)
            main = self._shape_all(
                sampler.drain(lambda batches: console.track(batches, "Tokenizing"))
            )
        else:
            main = self._shape(sampler.draw(wanted * per_row))
            self._keep_apart(main, sampler)
            held = self._shape(sampler.draw(options.holdout * per_row))
        self._require_answers(sampler)
        used = len(main.entries) + len(held.entries)
        tally.dropped["not_sampled"] = tally.read.total() - tally.dropped.total() - used
        self._check(main, held, wanted)
        tally.report(main.changed + held.changed)

        strata: Counter[str] = Counter()
        for pool in sampler.pools:
            strata[pool.stratum] += pool.population
        holdout = (
            self._finish(held, strata, {"in_calibration": len(main.entries)})
            if options.holdout
            else None
        )
        calibration = self._finish(main, strata, {"in_holdout": len(held.entries)})
        return dataclasses.replace(calibration, holdout=holdout)

    @property
    def libraries(self) -> list[str]:
        """The distributions whose versions can change the rows."""
        return ["tokenizers", "jinja2"] if self._renderer.used else ["tokenizers"]

    def describe_inputs(self) -> list[Input]:
        """Hash what `run` read."""
        described = [source.describe("source") for source in self.sources]
        described += [self.tokenizer.describe(), *self._exclusions.inputs]
        if template := self.options.chat_template:
            described.append(inputs.describe("chat-template", inputs.resolve_path(template)))
        return described

    def _require_answers(self, sampler: Sampler) -> None:
        tally = self._tally
        if tally.most_lack_answers and self.options.wanted_rows is not None:
            sampler.draw(_SECOND_LOOK)
        if not tally.most_lack_answers:
            return
        lost, needed = tally.dropped[NO_ANSWER], tally.length_needed
        advice = f"--seq-len {needed} would keep their answers"
        if needed > (limit := self.tokenizer.position_limit or MAX_SEQ_LEN):
            advice = (
                f"they need up to {needed:,} tokens and the model takes {limit:,}; shorten them"
            )
        raise ToolError(
            f"a row of {self.seq_len:,} tokens ends before any answer in {lost:,} of the "
            f"{counted(lost + tally.answered, 'chat')} tried; {advice}"
        )

    def _keep_apart(self, drawn: Shaped, sampler: Sampler) -> None:
        """Branches of one conversation, or two spellings of one text, belong on one side."""
        if not self.options.holdout:
            return
        taken = set().union(*(subjects(entry.record) for entry in drawn.entries))
        count = sampler.discard(lambda entry: not taken.isdisjoint(subjects(entry.record)))
        self._tally.dropped["related"] = count
        if count and self.options.samples == "all":
            self._tally.note(
                f"dropped {counted(count, 'record')} with a held-out text or opening question"
            )

    def _shape(self, draw: Draw) -> Shaped:
        if self._packer is None:
            return shaping.one_row_each(_entries(draw), self.options)
        pieces = [piece for entries, share in draw for piece in self._packer.pieces(entries, share)]
        return shaping.packed(pieces, self._packer, self.options)

    def _shape_all(self, entries: list[Entry]) -> Shaped:
        if self._packer is None:
            return shaping.one_row_each(entries, self.options)
        return shaping.packed([self._packer.whole(e) for e in entries], self._packer, self.options)

    def _check(self, main: Shaped, held: Shaped, wanted: int | None) -> None:
        options, tally = self.options, self._tally
        _require_rows(len(main.rows), wanted, "--samples", options, tally, self._shortage(main))
        if options.holdout:
            taken = f"; {counted(len(main.entries), 'record')} went to the calibration set"
            if tally.dropped["related"]:
                taken += ", and related ones repeat their text or opening question; lower --samples"
            _require_rows(len(held.rows), options.holdout, "--holdout", options, tally, taken)
        if tail := main.lost.get("tail"):
            tally.note(f"the last {counted(tail, 'token')} fill no row; --keep-tail keeps them")
        if self.weights:
            shares = _by_source(main, self._packer is not None)
            total, step = shares.total(), self._packer.capacity if self._packer else 1
            for index, weight in enumerate(self.weights):
                if shares[index] + step < total * weight / sum(self.weights):
                    tally.warn(
                        f"{self.sources[index].name} has too little data for its weight, "
                        f"and makes up {shares[index] / total:.0%} of the set"
                    )

    def _shortage(self, shaped: Shaped) -> str:
        if self._packer is None:
            return ""
        return (
            f"; {counted(sum(shaped.tokens), 'token')} are usable and a row takes "
            f"{self._packer.capacity:,} (lower --seq-len, or pass --keep-tail)"
        )

    def _finish(
        self, shaped: Shaped, strata: Counter[str], elsewhere: dict[str, int]
    ) -> CalibrationSet:
        options, tally = self.options, self._tally
        real = sum(len(row.ids) for row in shaped.rows)
        records, tokens = _by_source(shaped, in_tokens=False), _by_source(shaped, in_tokens=True)
        results: dict[str, Any] = {
            "seed": options.seed,
            "tokenizer": self.tokenizer.summary(),
            "rows": len(shaped.rows),
            "seq_len": self.seq_len,
            "tokens": {
                "real": real,
                "padded": len(shaped.rows) * self.seq_len if options.pad else real,
            },
            "read": tally.read.total(),
            "tokenized": tally.tokenized,
            "chosen": len(shaped.entries),
            "dropped": _nonzero(dict(tally.dropped) | elsewhere),
            "changed": _nonzero(shaped.changed),
            "tokens_left_out": _nonzero(shaped.lost),
            "sources": [
                {
                    "name": source.name,
                    "weight": self.weights[index] if self.weights else None,
                    "read": tally.read[index],
                    "chosen": records[index],
                    "tokens": tokens[index],
                }
                for index, source in enumerate(self.sources)
            ],
        }
        if options.stratify:
            chosen = Counter(entry.stratum for entry in shaped.entries)
            results["strata"] = {
                name: {"read": strata[name], "chosen": chosen[name]} for name in sorted(strata)
            }
        marks = tally.marks | marks_from_counts(results, options.for_manifest())
        results["marks"] = [mark for mark in MARKS if mark in marks]
        results["records"] = [entry.record.digest.hex() for entry in shaped.entries]
        side = options.padding_side or self.tokenizer.padding_side
        return CalibrationSet(
            shaped.rows, self.tokenizer, self.seq_len, side, options.pad, options.pack, results
        )


def _weights(sources: Sequence[Source], options: Options) -> list[float] | None:
    if all(source.weight is None for source in sources):
        return None
    if options.samples == "all":
        raise UsageError("--weights needs a number of --samples: `all` takes every record")
    return [source.weight or 1.0 for source in sources]


def _entries(draw: Draw) -> list[Entry]:
    return [entry for entries, _ in draw for entry in entries]


def _by_source(shaped: Shaped, in_tokens: bool) -> Counter[int]:
    totals: Counter[int] = Counter()
    for entry, tokens in zip(shaped.entries, shaped.tokens, strict=True):
        totals[entry.source] += tokens if in_tokens else 1
    return totals


def _nonzero(counts: dict[str, int]) -> dict[str, int]:
    return {name: count for name, count in sorted(counts.items()) if count}


def _require_rows(
    found: int, wanted: int | None, flag: str, options: Options, tally: Tally, detail: str = ""
) -> None:
    why = tally.account() + detail
    if not found:
        first = f"; the first bad row is {tally.first_invalid}" if tally.first_invalid else ""
        raise ToolError(f"no rows are left for {flag}: {why}{first}")
    if wanted is not None and found < wanted:
        message = f"only {found:,} of the {wanted:,} rows of {flag} exist: {why}"
        if options.exact:
            raise ToolError(message)
        if flag != "--samples" or options.samples is not None:
            tally.warn(message)
