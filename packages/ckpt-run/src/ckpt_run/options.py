"""What `merge` and `sample` can be asked. Importing this loads no framework."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

from ckpt_run.asking.common import MODEL_HELP, OUTPUT, Device, Force, Revision, ShardSize
from ckpt_run.asking.flags import Flag, Request, Writing
from ckpt_run.model.shards import DEFAULT_MAX_SHARD_SIZE
from manifest_common.disk.files import StrPath
from manifest_common.errors import UsageError

SAMPLES, SEQ_LEN = 72, 160
TOOL_SEQ_LEN = 640  # the most, for a chat with tools
MAX_SAMPLES, MAX_SEQ_LEN, MAX_SEED = 4096, 4096, 2**63 - 1

Samples = Annotated[
    int | None,
    Flag(
        "Rows that a language model writes, to calibrate on beside --calib. 0 leaves them out. "
        f"Default: {SAMPLES}, where the step calibrates.",
        "N",
    ),
]


def check_samples(samples: int | None, calib: object) -> None:
    if samples is not None and not 0 <= samples <= MAX_SAMPLES:
        raise UsageError(f"--samples must be from 0 to {MAX_SAMPLES:,}, not {samples}")
    if samples == 0 and calib is None:
        raise UsageError("--samples 0 leaves no rows to calibrate on; add --calib FILE")


@dataclass(frozen=True)
class Sample(Request):
    command = ("ckpt-run", "sample")

    model: Annotated[
        StrPath, Flag(MODEL_HELP, "MODEL", argument=True, role="author", pinned_by="--revision")
    ]
    output: Annotated[StrPath | None, Flag("Default: stdout.", "FILE", OUTPUT, stand_in="rows")]
    _: KW_ONLY
    samples: Annotated[
        int, Flag(f"How many rows, up to {MAX_SAMPLES:,}.", "N", least=1, most=MAX_SAMPLES)
    ] = SAMPLES
    seq_len: Annotated[
        int | None,
        Flag(
            f"Tokens in a row, up to {MAX_SEQ_LEN:,}. Default: {SEQ_LEN}, and up to {TOOL_SEQ_LEN} "
            "in a chat with tools.",
            "N",
        ),
    ] = None
    seed: Annotated[
        int, Flag("The same seed gives the same rows.", "N", least=0, most=MAX_SEED)
    ] = 0
    device: Device = "cpu"
    revision: Revision = None
    force: Force = False


@dataclass(frozen=True)
class Merge(Writing):
    command = ("ckpt-run", "merge")

    adapter: Annotated[
        StrPath,
        Flag(
            "Hub id or folder, from peft or mlx-lm.",
            "ADAPTER",
            argument=True,
            role="adapter",
            pinned_by="--revision",
        ),
    ]
    output: Annotated[StrPath, Flag("The checkpoint to write.", "DIR", OUTPUT, stand_in="merged")]
    _: KW_ONLY
    base: Annotated[
        StrPath | None,
        Flag(
            "The base model, or -. Default: the adapter names it.",
            "MODEL",
            role="base",
            pinned_by="--base-revision",
        ),
    ] = None
    dtype: Annotated[
        Literal["bfloat16", "float16", "float32"] | None,
        Flag("Default: the base's, or float32 if that would round away over 2% of the update."),
    ] = None
    max_shard_size: ShardSize = DEFAULT_MAX_SHARD_SIZE
    revision: Revision = None
    base_revision: Annotated[
        str | None, Flag("Branch, tag or commit of --base.", "REV", recorded=False)
    ] = None
    force: Force = False
