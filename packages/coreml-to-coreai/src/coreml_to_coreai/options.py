"""What `convert` can be asked."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from ckpt_run.asking.common import OUTPUT, Force, MaxTotalKl, MinTotalCosine
from ckpt_run.asking.flags import Flag, Writing
from manifest_common.disk.files import StrPath

MAX_KL, MIN_COSINE = 0.001, 0.9999
# The least difference sends a value to the next of 256 levels, and later layers follow it. So two
# runtimes round apart, and may differ by twice the loss that coreml-w8a8 allows.
MAX_KL_W8A8, MIN_COSINE_W8A8 = 0.04, 0.994
_LIMIT_HELP = "Exit with 3 if the {} against the source is {}. Default {}, or {} for W8A8."


@dataclass(frozen=True)
class Convert(Writing):
    command = ("coreml-to-coreai", "convert")

    source: Annotated[
        StrPath,
        Flag(
            "A bundle folder, an .mlpackage, or - for the previous step's output.",
            "BUNDLE",
            argument=True,
            role="model",
        ),
    ]
    output: Annotated[
        StrPath, Flag("The folder for the asset and its files.", "DIR", OUTPUT, stand_in="coreai")
    ]
    _: KW_ONLY
    data: Annotated[
        StrPath | None,
        Flag(
            "Rows or inputs to check on, or -: a language model takes the first, and others the "
            "first 8. Default: built-in text, or else random inputs.",
            "FILE",
            role="evaluation",
        ),
    ] = None
    max_kl: Annotated[
        float | None,
        Flag(_LIMIT_HELP.format("KL", "higher", MAX_KL, MAX_KL_W8A8), "X", least=0, liftable=True),
    ] = None
    min_cosine: Annotated[
        float | None,
        Flag(_LIMIT_HELP.format("cosine", "lower", MIN_COSINE, MIN_COSINE_W8A8), "X", most=1),
    ] = None
    max_total_kl: MaxTotalKl = None
    min_total_cosine: MinTotalCosine = None
    verify: Annotated[bool, Flag("Do not run the asset. Its total is then unknown.")] = True
    force: Force = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.verify:
            totals = ("max_total_kl", "min_total_cosine") if self.limits.named else ()
            idle = "has no effect with --no-verify; leave one of them out"
            self.refuse("data", "max_kl", "min_cosine", *totals, because=idle)
