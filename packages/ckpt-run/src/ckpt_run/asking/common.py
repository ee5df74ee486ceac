"""The options that several tools have."""

from typing import Annotated, Literal

from ckpt_run.asking.flags import Flag
from ckpt_run.limits import MAX_KL, MIN_COSINE, Limit
from manifest_common.disk.files import StrPath

OUTPUT = ("-o", "--output")
MODEL_HELP = "Hub id, checkpoint folder, .safetensors file, or - for the previous step's output."
_TOTAL_HELP = "Exit with 3 if the {} against the original model is {}. Default {}; `none` lifts it."

Model = Annotated[
    StrPath, Flag(MODEL_HELP, "MODEL", argument=True, role="model", pinned_by="--revision")
]
Revision = Annotated[str | None, Flag("Branch, tag or commit of a Hub id.", "REV", recorded=False)]
Device = Annotated[str, Flag("cpu, cuda, cuda:N or mps.", "NAME", recorded=False)]
Data = Annotated[
    StrPath | None,
    Flag("Rows to measure on, or -. Default: built-in text.", "FILE", role="evaluation"),
]
MaxKl = Annotated[
    float | None, Flag("Exit with 3 if the mean KL is above this.", "X", least=0, liftable=True)
]
MinCosine = Annotated[
    float | None, Flag("Exit with 3 if an encoder's mean cosine is below this.", "X", most=1)
]
MaxDrop = Annotated[
    float | None,
    Flag(
        "Exit with 3 if the task metric (right answers, accuracy, rank correlation, nDCG@10 or "
        "entity F1) falls by more points than this: 0.5 allows 92.0% to become 91.5%. "
        "Default: no limit.",
        "POINTS",
        least=0,
        liftable=True,
    ),
]
SampleLimit = Annotated[int | None, Flag("Use only the first N samples, or queries.", "N", least=1)]
_PROMPT_HELP = "What an embedder reads before each {}, such as E5's '{}: '. Default: its own."
QueryPrompt = Annotated[
    str | None, Flag(_PROMPT_HELP.format("query", "query"), "TEXT", public=True)
]
PassagePrompt = Annotated[
    str | None, Flag(_PROMPT_HELP.format("passage", "passage"), "TEXT", public=True)
]
MaxTotalKl = Annotated[
    Limit,
    Flag(
        _TOTAL_HELP.format("KL", "higher, or too many tool calls or entities are lost", MAX_KL),
        "X",
        public=True,
    ),
]
MinTotalCosine = Annotated[
    Limit, Flag(_TOTAL_HELP.format("cosine", "lower", MIN_COSINE), "X", public=True)
]
Original = Annotated[
    StrPath | None,
    Flag("Where the model that the steps began with is now, if it moved.", "MODEL", recorded=False),
]
ShardSize = Annotated[
    int | str,
    Flag("Most tensor bytes in one file. A larger tensor has its own.", "SIZE", public=True),
]
Backend = Annotated[
    Literal["torch", "coreml"],
    Flag("torch simulates Core ML anywhere; coreml is Apple's runtime, on macOS.", recorded=False),
]
ComputeUnits = Annotated[
    Literal["auto", "all", "cpu-only", "cpu-and-gpu", "cpu-and-ne"],
    Flag(
        "What --backend coreml may run on. auto is cpu-and-gpu for a package with states, "
        "cpu-and-ne for an anemll bundle, and otherwise all.",
        recorded=False,
    ),
]
Force = Annotated[bool, Flag("Replace an existing output.", recorded=False)]
Json = Annotated[bool, Flag("Print JSON, even on a terminal.", names=("--json",))]
