"""The rows that a model is to write, and whether a step that calibrates gets them."""

from __future__ import annotations

import hashlib
import io
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING

from ckpt_run.measuring.cache import cached, key_of
from ckpt_run.model import facts
from ckpt_run.options import MAX_SEQ_LEN, SAMPLES, SEQ_LEN, TOOL_SEQ_LEN
from ckpt_run.resources import Needs
from manifest_common import Checkpoint, ToolError, UsageError, open_checkpoint, read_manifest
from manifest_common.artifacts.rows import OWN_ROWS, Rows
from manifest_common.errors import require_extra
from manifest_common.manifest import Input
from manifest_common.terminal import console

if TYPE_CHECKING:
    from ckpt_run.running.footprint import Footprint, RowSizes
    from ckpt_run.sampling.leads import Lead
    from ckpt_run.step import Step

_TOKEN_BYTES = 12  # an id and its mask, as text


class NoAuthor(ToolError):
    """There is no checkpoint that writes text, as is usual for many a model."""


@dataclass(frozen=True)
class OwnRows:
    """The model fills each lead up to `length` tokens, with `words` and `stops`."""

    checkpoint: Checkpoint
    model: Footprint
    leads: Sequence[Lead]
    length: int
    words: list[int]
    stops: list[int]
    seed: int

    @property
    def sizes(self) -> RowSizes:
        from ckpt_run.running.footprint import RowSizes

        lengths = [max(self.length, len(lead.ids)) for lead in self.leads]
        return RowSizes(sum(lengths), max(lengths))

    def needs(self, device: object, beside_output: bool = True) -> Needs:
        from ckpt_run.sampling.decoding import sampling_needs

        unfinished = sum(len(lead.ids) < self.length for lead in self.leads)
        needs = sampling_needs(self.model, unfinished, self.length, device)
        if beside_output:
            return needs.beside_output() + Needs(_TOKEN_BYTES * self.sizes.tokens)
        return needs

    def lines(self, device: object, output: Path | None = None) -> Iterator[str]:
        """The key-value cache waits beside the step's `output`, or else in the temporary folder."""
        from ckpt_run.sampling.decoding import write_rows

        self.needs(device, output is not None).require(output, "write fewer or shorter rows")
        checkpoint = self.checkpoint
        if not all(file.exists() for file in checkpoint.files):  # it was opened by its headers
            checkpoint = open_checkpoint(checkpoint.source)
        scratch = output.parent if output else None
        for ids in write_rows(
            checkpoint, self.leads, self.length, self.words, self.stops, self.seed, device, scratch
        ):
            yield json.dumps({"input_ids": ids, "attention_mask": [1] * len(ids)}) + "\n"

    def write(self, device: object, output: Path | None = None, author: str | None = None) -> Rows:
        """Given the hash of the checkpoint as `author`, they are kept in the cache."""
        from ckpt_run.running.products import HAS_BFLOAT16

        def save(file: IO[bytes]) -> None:
            file.writelines(line.encode() for line in self.lines(device, output))
            self.checkpoint.require_unchanged()  # or they would be kept under its old hash

        asked = self.leads, self.length, self.words, self.stops, self.seed
        key = author and key_of("rows", author, asked, str(device), HAS_BFLOAT16)
        with cached(key, save, output.parent if output else None, "the model's own rows") as file:
            data = file.read()
        source = Input(OWN_ROWS, sha256=hashlib.sha256(data).hexdigest())
        return Rows(io.BytesIO(data), "the model's own rows", source)

    def announce(self, step: Step) -> None:
        """Before the step chooses its total's rows, which such rows must not be alone."""
        step.calibration.append(Input(OWN_ROWS))

    def write_for(self, step: Step, device: object) -> Rows:
        """Write them, as an input of the step."""
        rows = self.write(device, step.path, step.hash_of(self.checkpoint))
        step.other_inputs.append(rows.source)
        return rows


def plan_rows(
    checkpoint: Checkpoint,
    samples: int = SAMPLES,
    seq_len: int | None = None,
    seed: int = 0,
    context: int | None = None,
) -> OwnRows:
    """Refuse a model that cannot write rows, before a weight is read. No row passes `context`."""
    limit = min(filter(None, (facts.positions(checkpoint.require_config()), context, MAX_SEQ_LEN)))
    if seq_len is not None and not 2 <= seq_len <= limit:
        raise UsageError(f"--seq-len must be from 2 to {limit:,}, not {seq_len}")
    length, longest = seq_len or min(SEQ_LEN, limit), seq_len or min(TOOL_SEQ_LEN, limit)
    require_extra("ckpt-run", "run", "sampling rows", "torch", "transformers")
    from ckpt_run.abilities import read_abilities
    from ckpt_run.running.footprint import Footprint
    from ckpt_run.running.skeleton import Skeleton
    from ckpt_run.sampling.leads import Leads
    from ckpt_run.tokenizer.loading import ModelTokenizer

    name, skeleton = checkpoint.source.name, Skeleton.of(checkpoint)
    model = skeleton.model
    if not model.can_generate() or model.config.is_encoder_decoder or checkpoint.is_pooled_decoder:
        raise NoAuthor(
            f"{name} writes no text, and only a causal language model can write its own rows; "
            "make some with `calib-data build`"
        )
    tokenizer = ModelTokenizer(checkpoint.source)
    width = facts.vocabulary(model.config.to_dict()) or tokenizer.vocab_size
    added = tokenizer.backend.get_added_tokens_decoder()
    used = tokenizer.backend.get_vocab().values()
    words = sorted(i for i in used if i < width and not (i in added and tokenizer.is_special[i]))
    abilities = read_abilities(tokenizer, _lineage(checkpoint))
    leads = Leads(tokenizer, abilities, length, longest, seed).take(samples, words)
    if max(max(lead.ids) for lead in leads) >= width:
        raise ToolError(f"the tokenizer of {name} does not belong to its weights")
    stops = list(tokenizer.special_ids(width).eos)
    return OwnRows(checkpoint, Footprint(skeleton), leads, length, words, stops, seed)


def plan_for_step(
    find_author: Callable[[], Checkpoint],
    samples: int | None,
    has_calib: bool,
    *,
    seed: int = 0,
    context: int | None = None,
    advice: str = "give --calib",
) -> OwnRows | None:
    """What a step adds to `--calib`, given its `--samples`. With `--calib`, a model that cannot
    write rows goes without, unless a number of them was asked for."""
    if samples == 0:
        return None
    from ckpt_run.tokenizer.loading import NoTokenizer

    try:
        return plan_rows(find_author(), samples or SAMPLES, None, seed, context)
    except ToolError as error:
        if not has_calib:
            raise UsageError(f"{advice}, since the model cannot write rows: {error}") from None
        if samples:
            raise UsageError(f"leave out --samples: the model cannot write rows: {error}") from None
        if not isinstance(error, NoAuthor | NoTokenizer):
            console.note(f"only --calib calibrates, since the model cannot write rows: {error}")
        return None


def _lineage(checkpoint: Checkpoint) -> Input | None:
    """For the languages on an earlier model's card. It needs no hash of the weights."""
    with suppress(ToolError):
        return Input("model", manifest=read_manifest(checkpoint.source.folder))
    return None
