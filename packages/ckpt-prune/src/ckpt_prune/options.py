"""What the commands can be asked. An option that could have no effect is refused."""

import os
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from decimal import Decimal
from typing import Annotated, Literal

from ckpt_prune.layer_lists import parse_layers
from ckpt_run.asking.common import (
    OUTPUT,
    Data,
    Device,
    Force,
    MaxTotalKl,
    MinTotalCosine,
    Model,
    Original,
    Revision,
    ShardSize,
)
from ckpt_run.asking.flags import Flag, Flags, Writing
from ckpt_run.model.shards import DEFAULT_MAX_SHARD_SIZE
from ckpt_run.options import Samples, check_samples
from manifest_common.disk.files import StrPath
from manifest_common.disk.sizes import parse_size
from manifest_common.errors import UsageError

_COUNT = re.compile(r"([0-9]{1,3}(?:,[0-9]{3})+|[0-9][0-9_]{0,20}(?:\.[0-9]+)?)\s*([kmbt]?)", re.I)


def parse_count(text: str) -> int:
    """Read a number of parameters: `350M`, `1.5B`, `350,000,000`."""
    if match := _COUNT.fullmatch(text.strip()):
        number = Decimal(re.sub("[,_]", "", match[1]))
        count = number * 1000 ** ["", "k", "m", "b", "t"].index(match[2].lower())
        if count == int(count):
            return int(count)
    raise UsageError(f"{text!r} is not a number of parameters; write it like 350M or 1.5B")


def require_ordered(min_params: int | None, max_params: int | None) -> None:
    if min_params is not None and max_params is not None and min_params > max_params:
        raise UsageError(f"--min-params {min_params:,} is above --max-params {max_params:,}")


MinParams = Annotated[
    int | None, Flag("Fewest text parameters, such as 330M.", "N", parse=parse_count)
]
MaxParams = Annotated[
    int | None,
    Flag("Most text parameters, such as 350M, 1.5B or 350,000,000.", "N", parse=parse_count),
]
Dtype = Annotated[
    Literal["float32", "bfloat16"],
    Flag("Precision to score and repair in. The output keeps the input's types."),
]


@dataclass(frozen=True)
class Selection(Flags):
    """Which layers to cut. Give one field, or `max_params` with an optional `min_params`."""

    layers: Annotated[
        int | None,
        Flag("Keep the first N layers. A hybrid stack is cut in whole blocks.", "N", least=1),
    ] = None
    drop_layers: Annotated[
        Sequence[int] | None,
        Flag("Drop these layers, counted from 0: 3,7-9.", "LIST", parse=parse_layers, public=True),
    ] = None
    drop: Annotated[
        int | None,
        Flag("Drop the N least harmful, on --calib and the model's own rows.", "N", least=1),
    ] = None
    min_params: MinParams = None
    max_params: MaxParams = None

    def __post_init__(self) -> None:
        super().__post_init__()
        budget = self.max_params if self.min_params is None else self.min_params
        if sum(way is not None for way in (self.layers, self.drop_layers, self.drop, budget)) != 1:
            raise UsageError("give exactly one of --layers, --drop-layers, --drop and --max-params")
        if budget is not None and self.max_params is None:
            raise UsageError("--min-params needs --max-params; alone it would keep every layer")
        require_ordered(self.min_params, self.max_params)

    def fits(self, parameters: int) -> bool:
        below = self.max_params is None or parameters <= self.max_params
        return below and parameters >= (self.min_params or 0)


@dataclass(frozen=True)
class Prune(Writing):
    command = ("ckpt-prune", "prune")
    extra = "score"

    model: Model
    output: Annotated[StrPath | None, Flag("Folder to write.", "DIR", OUTPUT, stand_in="pruned")]
    selection: Selection
    _: KW_ONLY
    calib: Annotated[
        StrPath | None,
        Flag(
            "Rows from calib-data, or - for a pipe. Measures and repairs the cut.",
            "FILE",
            role="calibration",
        ),
    ] = None
    samples: Samples = None
    repair: Annotated[bool, Flag("With --calib or --drop: change no weight.")] = True
    max_kl: Annotated[
        float | None,
        Flag(
            "Exit with 3 if the KL on held-out rows is above this. Needs --calib or --drop.",
            "X",
            least=0,
            liftable=True,
        ),
    ] = None
    data: Data = None
    max_total_kl: MaxTotalKl = None
    min_total_cosine: MinTotalCosine = None
    original: Original = None
    verify: Annotated[bool, Flag("With --calib or --drop: no reload, and no total.")] = True
    keep_vision: Annotated[bool, Flag("Keep a multimodal model multimodal.")] = False
    max_shard_size: ShardSize = DEFAULT_MAX_SHARD_SIZE
    device: Device = "cpu"
    dtype: Dtype = "float32"
    revision: Revision = None
    force: Force = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_samples(self.samples, self.calib)
        if not self.has_rows:
            only_copies = "needs --calib: without it, the layers are only copied"
            self.refuse("max_kl", "repair", "verify", "dtype", because=only_copies)
            if not self._asks_for_total:
                self.refuse("device", because=only_copies)
        if self._asks_for_total and not self.verify:
            raise UsageError(
                "--no-verify leaves the total unmeasured, so it cannot go with --data, "
                "--max-total-kl or --min-total-cosine"
            )

    @property
    def shard_bytes(self) -> int:
        return parse_size(str(self.max_shard_size))

    @property
    def has_rows(self) -> bool:
        """`--drop` cannot do without rows, so the model writes them if none are given."""
        return self.calib is not None or self.selection.drop is not None or bool(self.samples)

    @property
    def _asks_for_total(self) -> bool:
        return self.data is not None or self.limits.named

    @property
    def measures_total(self) -> bool:
        """A cut by position runs a model only if it is given rows or a limit for the total."""
        return self._asks_for_total or (self.has_rows and self.verify)


@dataclass(frozen=True)
class Vocab(Writing):
    command = ("ckpt-prune", "vocab")
    extra = "score"

    model: Model
    output: Annotated[StrPath, Flag("Folder to write.", "DIR", OUTPUT, stand_in="cut")]
    keep: Annotated[
        StrPath | Sequence[StrPath],
        Flag(
            "Rows in MODEL's tokenizer whose tokens stay, or -. May be repeated.",
            "FILE",
            role="calibration",
        ),
    ]
    _: KW_ONLY
    max_tokens: Annotated[
        int | None,
        Flag(
            "Most tokens to keep. What the rows leave of it goes to the likeliest pieces, so "
            "their rare words show. Default: the rows' tokens, hidden among three times as many.",
            "N",
            least=1,
        ),
    ] = None
    max_total_kl: MaxTotalKl = None
    min_total_cosine: MinTotalCosine = None
    original: Original = None
    max_shard_size: ShardSize = DEFAULT_MAX_SHARD_SIZE
    device: Device = "cpu"
    revision: Revision = None
    force: Force = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.kept_rows:
            raise UsageError("give the rows whose tokens should stay with --keep")
        if not self.limits.named:
            self.refuse("device", because="needs a limit on the total: otherwise no model is run")

    @property
    def kept_rows(self) -> list[StrPath]:
        return [self.keep] if isinstance(self.keep, str | os.PathLike) else list(self.keep)
