"""`sample`: a model's own text as calibration rows, in memory or in a file."""

import hashlib
import io
import json
from collections.abc import Iterator
from pathlib import Path

from ckpt_run.asking.flags import takes
from ckpt_run.asking.recording import recorded_command
from ckpt_run.model import facts
from ckpt_run.model.opening import open_model
from ckpt_run.options import MAX_SAMPLES, MAX_SEQ_LEN, SAMPLES, SEQ_LEN, Sample
from ckpt_run.resources import Needs
from manifest_common import Checkpoint, Manifest, Output, UsageError
from manifest_common.artifacts.rows import KIND, OWN_ROWS, Rows
from manifest_common.errors import require_extra
from manifest_common.manifest import Input

_TOKEN_BYTES = 12  # an id and its mask, as text


def row_length(checkpoint: Checkpoint, samples: int, seq_len: int | None, seed: int) -> int:
    """Refuse what cannot be sampled, before any framework is loaded."""
    limit = min(facts.positions(checkpoint.require_config()) or MAX_SEQ_LEN, MAX_SEQ_LEN)
    length = min(SEQ_LEN, limit) if seq_len is None else seq_len
    for flag, value, least, most in (
        ("--samples", samples, 1, MAX_SAMPLES),
        ("--seq-len", length, 2, limit),
        ("--seed", seed, 0, 2**63 - 1),
    ):
        if not least <= value <= most:
            raise UsageError(f"{flag} must be from {least} to {most:,}, not {value}")
    return length


def sampled_lines(
    checkpoint: Checkpoint,
    samples: int,
    seq_len: int | None,
    seed: int,
    device: object,
    output: Path | None = None,
) -> Iterator[str]:
    """The key-value cache waits beside the step's `output`, or else in the temporary folder."""
    length = row_length(checkpoint, samples, seq_len, seed)
    require_extra("ckpt-run", "run", "sampling rows", "torch", "transformers")
    from ckpt_run.tokenizer.loading import ModelTokenizer

    tokenizer = ModelTokenizer(checkpoint.source)
    from ckpt_run.running.footprint import Footprint
    from ckpt_run.running.skeleton import Skeleton
    from ckpt_run.sampling.decoding import sampling_needs, write_rows

    needs = sampling_needs(Footprint(Skeleton.of(checkpoint)), samples, length, device)
    if output:
        needs = needs.beside_output() + Needs(_TOKEN_BYTES * samples * length)
    needs.require(output, "write fewer or shorter rows")
    scratch = output.parent if output else None
    for ids in write_rows(checkpoint, tokenizer, samples, length, seed, device, scratch):
        yield json.dumps({"input_ids": ids, "attention_mask": [1] * len(ids)}) + "\n"


def sample_rows(
    checkpoint: Checkpoint,
    samples: int = SAMPLES,
    seq_len: int | None = None,
    seed: int = 0,
    device: object = "cpu",
    output: Path | None = None,
) -> Rows:
    """Chats and plain texts that the model writes, for a step that was given no rows."""
    data = "".join(sampled_lines(checkpoint, samples, seq_len, seed, device, output)).encode()
    source = Input(OWN_ROWS, sha256=hashlib.sha256(data).hexdigest())
    return Rows(io.BytesIO(data), "the model's own rows", source)


@takes(Sample)
def sample(asked: Sample) -> Manifest:
    """Write such rows to a file, with a manifest."""
    samples, seed, device = asked.samples, asked.seed, asked.device
    checkpoint = open_model(asked.model, asked.revision)
    length = row_length(checkpoint, samples, asked.seq_len, seed)
    with Output(asked.output or "", KIND, force=asked.force, inputs=checkpoint.files) as out:
        with out.staging.open("w", encoding="ascii") as file:
            file.writelines(sampled_lines(checkpoint, samples, length, seed, device, out.path))
        from ckpt_run.tokenizer.loading import ModelTokenizer

        tokenizer = ModelTokenizer(checkpoint.source).summary()
        inputs = [checkpoint.describe("author")]
        return out.publish(
            "ckpt-run",
            inputs=inputs,
            command=recorded_command(asked, inputs),
            options={"samples": samples, "seq_len": length, "seed": seed, "device": device},
            libraries=["torch", "transformers"],
            results={"rows": samples, "tokens": samples * length, "tokenizer": tokenizer},
        )
