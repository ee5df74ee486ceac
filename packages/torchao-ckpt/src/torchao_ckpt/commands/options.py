"""What the commands that write can be asked. Importing this loads no framework."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated

from ckpt_run.asking.common import (
    OUTPUT,
    Force,
    MaxKl,
    MaxTotalKl,
    MinCosine,
    MinTotalCosine,
    Model,
    Original,
    Revision,
    ShardSize,
)
from ckpt_run.asking.flags import Flag, Writing
from ckpt_run.format.schemes import INT4, INT8_COARSE
from ckpt_run.model.shards import DEFAULT_MAX_SHARD_SIZE
from ckpt_run.options import check_samples
from manifest_common import UsageError
from manifest_common.disk.files import StrPath
from manifest_common.disk.sizes import parse_size
from torchao_ckpt.selection.recipe import Recipe

TOOL = "torchao-ckpt"

Quantized = Annotated[
    StrPath,
    Flag(
        "A quantized checkpoint, given as MODEL is.",
        "QUANTIZED",
        argument=True,
        role="model",
        pinned_by="--revision",
    ),
]
Dtype = Annotated[
    str | None,
    Flag("Convert to bfloat16, float16 or float32. Default: as it is.", "NAME", public=True),
]


@dataclass(frozen=True)
class Quantize(Writing):
    command = (TOOL, "quantize")

    model: Model
    output: Annotated[StrPath | None, Flag("Folder to write.", "DIR", OUTPUT, stand_in="quantized")]
    recipe: Recipe = field(default_factory=Recipe)
    _: KW_ONLY
    calib: Annotated[
        StrPath | None,
        Flag(
            "Rows to calibrate on, beside the model's own; or -. Not for int8 or float8 rounding.",
            "FILE",
            role="calibration",
        ),
    ] = None
    eval_data: Annotated[
        StrPath | None,
        Flag(
            "Rows to measure the result and the total on, or -. --max-kl and --min-cosine "
            "need them.",
            "FILE",
            ("--eval", "--data"),
            role="evaluation",
        ),
    ] = None
    max_kl: MaxKl = None
    min_cosine: MinCosine = None
    max_total_kl: MaxTotalKl = None
    min_total_cosine: MinTotalCosine = None
    original: Original = None
    max_error: Annotated[
        float | None,
        Flag(
            "Limit on a weight's relative error. Default: 0.1; int4 0.5; with a budget 0.75.",
            "X",
            least=0,
            liftable=True,
        ),
    ] = None
    max_bytes: Annotated[
        int | str | None,
        Flag(
            "Such as 95MB. blockwise, palette: the size to fill, which the exported bundle fits "
            "too. Otherwise, exit with 3 past it.",
            "SIZE",
            public=True,
        ),
    ] = None
    max_download: Annotated[
        int | str | None,
        Flag("int8-coarse: the size to fill, of the exported bundle's zip.", "SIZE", public=True),
    ] = None
    context: Annotated[
        int | None,
        Flag(
            "Most tokens in a text: the bundle fits its budget, and its memory is shown, at this "
            "context, which export or convert then takes. Default: theirs.",
            "N",
            least=4,
        ),
    ] = None
    verify: Annotated[bool, Flag("Do not read the tensors back.")] = True
    dtype: Dtype = None
    device: Annotated[
        str | None,
        Flag(
            "cpu, cuda, cuda:N or mps. Default: cpu; with a budget, a GPU if one works.",
            "NAME",
            recorded=False,
        ),
    ] = None
    max_shard_size: ShardSize = DEFAULT_MAX_SHARD_SIZE
    revision: Revision = None
    force: Force = False

    def __post_init__(self) -> None:
        super().__post_init__()
        recipe = self.recipe
        if not recipe.is_solved and recipe.type != INT4.name:
            types = f"{INT4.name}, blockwise, palette and int8-coarse"
            only = f"applies only to --type {types}; this one needs no rows"
            self.refuse("calib", "samples", "seed", because=only)
        if recipe.type == INT8_COARSE.name:
            if self.download_limit is None:
                raise UsageError(f"--type {recipe.type} takes --max-download SIZE")
        else:
            self.refuse("max_download", because=f"applies only to --type {INT8_COARSE.name}")
            if recipe.is_solved and (self.byte_limit is None) == (recipe.bits is None):
                raise UsageError(f"--type {recipe.type} takes either --max-bytes SIZE or --bits N")
        check_samples(recipe.samples, self.calib)
        if not self.calibrates:
            self.refuse("seed", because="needs --calib or --samples")
        if self.eval_data is None:
            self.refuse("max_kl", "min_cosine", because="needs rows to measure on; add --eval FILE")
        if not self.verify:
            self.refuse("max_error", because="needs the check that --no-verify turns off")

    @property
    def calibrates(self) -> bool:
        return self.recipe.is_solved or self.calib is not None or bool(self.recipe.samples)

    @property
    def byte_limit(self) -> int | None:
        return None if self.max_bytes is None else parse_size(str(self.max_bytes))

    @property
    def download_limit(self) -> int | None:
        return None if self.max_download is None else parse_size(str(self.max_download))

    @property
    def shard_bytes(self) -> int:
        return parse_size(str(self.max_shard_size))


@dataclass(frozen=True)
class Dequantize(Writing):
    command = (TOOL, "dequantize")

    model: Quantized
    output: Annotated[StrPath, Flag("Folder to write.", "DIR", OUTPUT, stand_in="dequantized")]
    _: KW_ONLY
    dtype: Dtype = None
    max_shard_size: ShardSize = DEFAULT_MAX_SHARD_SIZE
    revision: Revision = None
    force: Force = False
