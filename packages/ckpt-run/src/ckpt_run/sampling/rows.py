"""`sample`: a model's own text as calibration rows, in memory or in a file."""

from pathlib import Path

from ckpt_run.asking.flags import takes
from ckpt_run.asking.recording import recorded_command
from ckpt_run.model.opening import open_model
from ckpt_run.options import SAMPLES, Sample
from ckpt_run.sampling.own_rows import plan_rows
from manifest_common import Checkpoint, Manifest, Output
from manifest_common.artifacts.rows import KIND, Rows


def sample_rows(
    checkpoint: Checkpoint,
    samples: int = SAMPLES,
    seq_len: int | None = None,
    seed: int = 0,
    device: object = "cpu",
    output: Path | None = None,
) -> Rows:
    """Chats and plain texts that the model writes. Scratch files go beside `output`."""
    Sample(checkpoint.source.name, None, samples=samples, seq_len=seq_len, seed=seed)  # checks them
    return plan_rows(checkpoint, samples, seq_len, seed).write(device, output)


@takes(Sample)
def sample(asked: Sample) -> Manifest:
    """Write such rows to a file, with a manifest."""
    samples, seed, device = asked.samples, asked.seed, asked.device
    checkpoint = open_model(asked.model, asked.revision)
    with Output(asked.output or "", KIND, force=asked.force, inputs=checkpoint.files) as out:
        own = plan_rows(checkpoint, samples, asked.seq_len, seed)
        with out.staging.open("w", encoding="ascii") as file:
            file.writelines(own.lines(device, out.path))
        from ckpt_run.tokenizer.loading import ModelTokenizer

        tokenizer = ModelTokenizer(checkpoint.source).summary()
        inputs = [checkpoint.describe("author")]
        return out.publish(
            "ckpt-run",
            inputs=inputs,
            command=recorded_command(asked, inputs),
            options={"samples": samples, "seq_len": own.length, "seed": seed, "device": device},
            libraries=["torch", "transformers"],
            results={"rows": samples, "tokens": own.sizes.tokens, "tokenizer": tokenizer},
        )
