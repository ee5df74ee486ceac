"""What `merge` and `sample` can be asked. Importing this loads no framework."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

from ckpt_run.asking.common import MODEL_HELP, OUTPUT, Device, Force, Revision, ShardSize
from ckpt_run.asking.flags import Flag, Request, Writing
from ckpt_run.model.shards import DEFAULT_MAX_SHARD_SIZE
from manifest_common.disk.files import StrPath

SAMPLES, SEQ_LEN = 72, 160
MAX_SAMPLES, MAX_SEQ_LEN = 4096, 4096


@dataclass(frozen=True)
class Sample(Request):
    command = ("ckpt-run", "sample")

    model: Annotated[
        StrPath, Flag(MODEL_HELP, "MODEL", argument=True, role="author", pinned_by="--revision")
    ]
    output: Annotated[StrPath | None, Flag("Default: stdout.", "FILE", OUTPUT, stand_in="rows")]
    _: KW_ONLY
    samples: Annotated[int, Flag(f"How many rows, up to {MAX_SAMPLES:,}.", "N")] = SAMPLES
    seq_len: Annotated[
        int | None, Flag(f"Tokens in a row, up to {MAX_SEQ_LEN:,}. Default: {SEQ_LEN}.", "N")
    ] = None
    seed: Annotated[int, Flag("The same seed gives the same rows.", "N")] = 0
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
