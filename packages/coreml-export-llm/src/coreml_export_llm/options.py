"""What a caller can choose. Importing this loads no framework."""

import re
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Literal

from ckpt_run.asking.common import (
    OUTPUT,
    Backend,
    ComputeUnits,
    Data,
    Force,
    MaxTotalKl,
    Model,
    Original,
    Revision,
)
from ckpt_run.asking.flags import Flag, Flags, Writing
from ckpt_run.limits import TotalLimits
from ckpt_run.options import Samples, check_samples
from manifest_common import ToolError, UsageError
from manifest_common.disk.files import StrPath
from manifest_common.disk.sizes import parse_size

Interface = Literal["stateful", "swift-transformers", "logits", "anemll"]
Logits = Literal["all", "last"]
Weights = Literal["fp16", "int8", "int4", "blockwise", "palette"]

DEFAULT_CONTEXT = {"stateful": 2048, "swift-transformers": 2048, "logits": 512, "anemll": 512}
DEFAULT_GROUP_SIZE = 32
DEFAULT_MAX_KL = {"fp16": 0.005, "int8": 0.05, "int4": 0.75}
DEFAULT_NEW_TOKENS = 128
DEFAULT_CHAT_TOKENS = 512
MIN_CONTEXT = 4  # swift-transformers stops on a narrower range of query lengths
MAX_CONTEXT = 2**20

_NAME = re.compile(r"\w[\w .-]{0,99}")


Zip = Annotated[bool, Flag("Also write the bundle as <folder>.zip.", recorded=False)]


@dataclass(frozen=True)
class ExportOptions(Flags):
    """The flags of ``export``, under the same names. None stands for the documented default."""

    interface: Annotated[
        Interface, Flag("How an app calls the package. anemll is for the Neural Engine.")
    ] = "stateful"
    context: Annotated[
        int | None,
        Flag(
            "Most tokens in a text. Default: the checkpoint's own --context, else 2048, or 512 for "
            "logits and anemll; at most the model's. anemll needs a multiple of 64.",
            "N",
            least=MIN_CONTEXT,
            most=MAX_CONTEXT,
        ),
    ] = None
    weights: Annotated[
        Weights | None,
        Flag(
            "How matrices are stored. blockwise and palette need a checkpoint that "
            "`torchao-ckpt quantize` made with that --type. "
            "Default: a quantized checkpoint's own format, else fp16."
        ),
    ] = None
    embedding_weights: Annotated[
        Weights | None, Flag("The table and head. Default: as --weights; int8 beside int4.")
    ] = None
    group_size: Annotated[
        int | None, Flag("Weights that share an int4 scale. Default: 32.", "N", least=2)
    ] = None
    name: Annotated[
        str | None, Flag("The package's name. Default: the model's.", "TEXT", public=True)
    ] = None
    model_id: Annotated[
        str | None,
        Flag(
            "The Hub id to record, and a local model's base_model in the card. "
            "Default: the lineage's first Hub id, else its folder's name.",
            "ID",
            public=True,
        ),
    ] = None
    runtime: Annotated[
        str, Flag("The value of `runtime` in metadata.json.", "TEXT", public=True)
    ] = "coreml"
    zip: Zip = False
    compile: Annotated[bool, Flag("Do not compile, even on a Mac.", recorded=False)] = True
    verify: Annotated[bool, Flag("Skip the check and the total.")] = True
    verify_tokens: Annotated[
        int | None,
        Flag(
            "Tokens checked in a row. Default: 256, or past a sliding window; "
            "whole rows of --data.",
            "N",
            least=MIN_CONTEXT,
        ),
    ] = None
    max_kl: Annotated[
        float | None,
        Flag(
            "Exit with 3 if the mean KL against MODEL is higher. "
            "Default: 0.005, int8 0.05, int4 0.75.",
            "X",
            least=0,
        ),
    ] = None
    backend: Backend = "torch"
    compute_units: ComputeUnits = "auto"
    max_total_kl: MaxTotalKl = None
    logits: Annotated[
        Logits,
        Flag(
            "The tokens of a call that get logits. last makes a prefill cheaper, and needs "
            "--interface stateful."
        ),
    ] = "all"
    chunks: Annotated[
        int | None,
        Flag(
            "For anemll: the files that hold the layers. "
            "Default: the fewest that keep each under 950 MB.",
            "N",
            least=1,
            most=99,
        ),
    ] = None
    max_bytes: Annotated[
        int | str | None,
        Flag(
            "Fail, before writing weights, if the bundle's folder would be larger, such as 95MB "
            "or 1GiB. Every file counts but the compiled copy of the package.",
            "SIZE",
            public=True,
        ),
    ] = None
    decompose_attention: Annotated[
        bool,
        Flag(
            "Avoid the fused attention op, which is reported to crash on the CPU alone. "
            "logits and anemll always do."
        ),
    ] = False

    max_download: Annotated[
        int | str | None,
        Flag(
            "Write the zip, and exit with 3 if it is larger, such as 75MB. With --zip alone: the "
            "size that an int8-coarse checkpoint was made for.",
            "SIZE",
            public=True,
        ),
    ] = None

    @property
    def download_limit(self) -> int | None:
        return None if self.max_download is None else parse_size(str(self.max_download))

    @property
    def byte_limit(self) -> int | None:
        return None if self.max_bytes is None else parse_size(str(self.max_bytes))

    def __post_init__(self) -> None:
        object.__setattr__(self, "max_bytes", self.byte_limit)
        object.__setattr__(self, "max_download", self.download_limit)
        if self.max_download is not None:
            object.__setattr__(self, "zip", True)
        super().__post_init__()
        if self.logits == "last" and self.interface != "stateful":
            raise UsageError(
                f"--logits last is for --interface stateful; the outputs of {self.interface} "
                "are fixed by what calls it"
            )
        if self.chunks is not None and self.interface != "anemll":
            raise UsageError("--chunks is for --interface anemll")
        if self.name is not None and not _NAME.fullmatch(self.name):
            raise UsageError("--name takes up to 100 letters, digits, spaces, '.', '-' and '_'")
        for flag, text in (("--model-id", self.model_id), ("--runtime", self.runtime)):
            if text is not None and not (text.strip() and text.isprintable()):
                raise UsageError(f"{flag} takes printable text, not {text!r}")
        if not self.verify:
            self.refuse(
                "max_kl", "verify_tokens", "backend", because="has no effect with --no-verify"
            )
        if TotalLimits.parse(self.max_total_kl).named and not self.verify:
            raise ToolError("--max-total-kl sets a limit on the total, which --no-verify skips")


@dataclass(frozen=True)
class Export(Writing):
    command = ("coreml-export-llm", "export")

    model: Model
    output: Annotated[
        StrPath | None, Flag("The bundle folder to write.", "DIR", OUTPUT, stand_in="bundle")
    ]
    options: ExportOptions = field(default_factory=ExportOptions)
    _: KW_ONLY
    calib: Annotated[
        StrPath | None,
        Flag("Rows to calibrate int4 and measure activations on.", "FILE", role="calibration"),
    ] = None
    samples: Samples = None
    data: Data = None
    original: Original = None
    revision: Revision = None
    force: Force = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_samples(self.samples, self.calib)

    @property
    def limits(self) -> TotalLimits:
        return TotalLimits.parse(self.options.max_total_kl)


@dataclass(frozen=True)
class Sampling(Flags):
    """How tokens are picked. None is the model's own setting. Temperature 0 is greedy."""

    max_new_tokens: Annotated[
        int | None,
        Flag(
            f"Most tokens in an answer. Default: the model's, else {DEFAULT_NEW_TOKENS}; "
            f"{DEFAULT_CHAT_TOKENS} in a chat with a template.",
            "N",
            least=1,
        ),
    ] = None
    temperature: Annotated[
        float | None,
        Flag("0 is greedy; above it, sample. Default: the model's, else 0.", "X", least=0),
    ] = None
    top_k: Annotated[
        int | None, Flag("Sample from the N likeliest. Default: the model's.", "N", least=1)
    ] = None
    top_p: Annotated[
        float | None,
        Flag(
            "Sample from this much probability, 0 to 1. Default: the model's.", "X", least=0, most=1
        ),
    ] = None
    seed: Annotated[int | None, Flag("The seed for sampling. Default: 0.", "N", least=0)] = None
