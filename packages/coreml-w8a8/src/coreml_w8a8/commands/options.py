"""What the commands can be asked. An option that would have no effect is refused."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated

from ckpt_run.asking.common import (
    OUTPUT,
    Device,
    Force,
    MaxTotalKl,
    MinTotalCosine,
    Model,
    Original,
    PassagePrompt,
    QueryPrompt,
    Revision,
)
from ckpt_run.asking.flags import Flag, Writing
from ckpt_run.options import Samples, check_samples
from coreml_w8a8.encoders.conversion_plan import Target, Task, parse_lengths
from coreml_w8a8.policy import MaxKl, MinCosine, Policy
from manifest_common.disk.files import StrPath

Verify = Annotated[bool, Flag("Do not measure the saved result.")]


class _Checked(Writing):
    extra = "convert"

    verify: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.limits.named and not self.verify:
            self._refuse_with("--no-verify", "max_total_kl", "min_total_cosine")

    def _refuse_with(self, cause: str, *fields: str) -> None:
        self.refuse(*fields, because=f"has no effect with {cause}; leave one of them out")


@dataclass(frozen=True)
class Convert(_Checked):
    command = ("coreml-w8a8", "convert")

    model: Model
    output: Annotated[
        StrPath,
        Flag(
            "A folder for a bundle: the package with its tokenizer, labels, prompts and Swift. "
            "Or X.mlpackage, for the package alone.",
            "OUT",
            OUTPUT,
            stand_in="encoder",
        ),
    ]
    _: KW_ONLY
    task: Annotated[
        Task | None, Flag("Default: what the model's head is for. embed drops any head.")
    ] = None
    seq_len: Annotated[
        int | str | Sequence[int] | None,
        Flag(
            "The input length in tokens, which every call pays for. Several share their weights, "
            "and need iOS 18. Default: the model's saved one up to 2,048, or 512.",
            "N[,N...]",
            parse=parse_lengths,
            public=True,
        ),
    ] = None
    query_prompt: QueryPrompt = None
    passage_prompt: PassagePrompt = None
    target: Annotated[
        Target | None,
        Flag(
            "What the graph is laid out for, and the bundle's Swift asks for. W8A8 and palettes "
            "are for neural-engine. Default: a quantized checkpoint's own, or the GPU's layout "
            "on any unit."
        ),
    ] = None
    revision: Revision = None
    calib: Annotated[
        StrPath | None,
        Flag(
            "Rows that show how much room activations need in float16, as --data does too.",
            "FILE",
            role="calibration",
        ),
    ] = None
    data: Annotated[
        StrPath | None,
        Flag(
            "Token rows to verify on (- for a pipe). Default: built in.", "FILE", role="evaluation"
        ),
    ] = None
    max_kl: MaxKl = None
    min_cosine: MinCosine = None
    max_total_kl: MaxTotalKl = None
    min_total_cosine: MinTotalCosine = None
    original: Original = None
    verify: Verify = True
    force: Force = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.verify:
            self._refuse_with("--no-verify", "data", "max_kl", "min_cosine")


@dataclass(frozen=True)
class Quantize(_Checked):
    command = ("coreml-w8a8", "quantize")

    package: Annotated[
        StrPath,
        Flag(
            "A float16 .mlpackage or bundle, or - for a pipe.", "PKG", argument=True, role="model"
        ),
    ]
    output: Annotated[
        StrPath | None,
        Flag(
            "The .mlpackage to write, or the folder if PKG is a bundle.",
            "OUT",
            OUTPUT,
            stand_in="w8a8",
        ),
    ]
    calib: Annotated[
        StrPath | None,
        Flag(
            "Token rows (- for a pipe), an .npz, JSON Lines of named inputs, or images. "
            "A language model also writes its own rows.",
            "FILE",
            role="calibration",
        ),
    ] = None
    policy: Policy = field(default_factory=Policy)
    _: KW_ONLY
    samples: Samples = None
    evaluation: Annotated[
        StrPath | None,
        Flag(
            "Data to verify on. Default: a fifth of --calib, at most 256 samples.",
            "FILE",
            ("--eval", "--data"),
            role="evaluation",
        ),
    ] = None
    max_total_kl: MaxTotalKl = None
    min_total_cosine: MinTotalCosine = None
    original: Original = None
    report: Annotated[
        StrPath | None, Flag("Also write a page of charts.", "FILE.html", recorded=False)
    ] = None
    function: Annotated[
        str | None,
        Flag(
            "The function of a multifunction package to calibrate and check. "
            "The others get int8 weights alone.",
            "NAME",
            public=True,
        ),
    ] = None
    device: Device = "cpu"
    verify: Verify = True
    force: Force = False

    def require_effect(self) -> None:
        """For a real run. A dry run reads no data, so it takes any of them."""
        recipe, judging = f"--recipe {self.policy.recipe}", ("max_kl", "min_cosine", "metric")
        if self.policy.recipe != "weights-only":
            check_samples(self.samples, self.calib)
        if not self.verify:
            self._refuse_with("--no-verify", "evaluation")
        if self.policy.recipe == "smooth":  # its search has a use for all the others
            return
        self._refuse_with(recipe, "rotation", "output_pairs")
        if not self.verify:
            self._refuse_with(f"{recipe} and --no-verify", *judging, "seed")
        if self.evaluation is not None:
            self._refuse_with(f"{recipe} and --eval", "seed")
        if self.policy.recipe != "weights-only":
            return
        self._refuse_with(recipe, "activations", "seed", "samples")
        if not self.verify:
            self._refuse_with(f"{recipe} and --no-verify", "calib")
        elif self.evaluation is not None:
            self._refuse_with(f"{recipe} and --eval", "calib")
        elif self.calib is None:
            self.refuse(*judging, because="needs data to judge the result on; give --eval")
