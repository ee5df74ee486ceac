"""What `predict` and `compare` can be asked. Importing this loads no framework."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from ckpt_run.asking.common import (
    Backend,
    ComputeUnits,
    Device,
    MaxDrop,
    MaxKl,
    MinCosine,
    PassagePrompt,
    QueryPrompt,
    SampleLimit,
)
from ckpt_run.asking.flags import Flag, Request
from ckpt_run.records.options import Encoding, IgnoreColumn, Template, TextColumn
from manifest_common.disk.files import StrPath

if TYPE_CHECKING:
    from ckpt_run.measuring.task_files import TaskFile
    from coreml_run.feeding.samples import Samples
    from coreml_run.mlpackage.package import PackageLike
else:  # Python may pass them opened, and a command line gives their paths
    PackageLike = Samples = TaskFile = str

DATA_HELP = "Token rows, .npz, JSON Lines of named inputs, an image, a folder of images, or -."

Package = Annotated[
    PackageLike,
    Flag(
        "An .mlpackage, a bundle folder, or - for the previous step's output.",
        "PKG",
        argument=True,
        role="model",
    ),
]
Function = Annotated[
    str | None, Flag("A function of a multifunction package, not its default.", "NAME")
]
Resize = Annotated[
    Literal["crop", "stretch", "none"],
    Flag(
        "For an image of a size that the model does not take: scale it and crop the centre, "
        "stretch it, or refuse it."
    ),
]


@dataclass(frozen=True)
class Predict(Request):
    command = ("coreml-run", "predict")

    package: Package
    data: Annotated[
        StrPath | Samples | Sequence[StrPath],
        Flag(
            "For an encoder, texts: a text file, JSON, a table or -, as calib-data reads. "
            f"Each gets one answer, in order. Or: {DATA_HELP} May be repeated.",
            "FILE",
            role="evaluation",
        ),
    ] = ()
    _: KW_ONLY
    texts: Annotated[
        str | Sequence[str | Sequence[str]],
        Flag("A text for an encoder. May be repeated.", "TEXT", ("--text",)),
    ] = ()
    text_column: TextColumn = ()
    ignore_column: IgnoreColumn = ()
    template: Template = None
    encoding: Encoding = None
    text_format: Annotated[
        Literal["text", "lines", "json", "jsonl", "csv", "tsv", "parquet", "arrow"] | None,
        Flag(
            "How to read texts. `lines` is `text`, and `jsonl` is `json`. Default: by the ending, "
            "or else by the content.",
            names=("--format",),
        ),
    ] = None
    prompt: Annotated[
        str | Sequence[str],
        Flag(
            "A prompt saved with the model, or `none`; two for an embedder's pairs, as in "
            "query,document. Default: the model's default prompt.",
            "NAME[,NAME]",
            parse=str,
        ),
    ] = ()
    tokenizer: Annotated[
        StrPath | None,
        Flag(
            "Hub id or folder with the tokenizer for texts. Default: the bundle's, or that of the "
            "checkpoint in the package's manifest.",
            "MODEL",
            role="tokenizer",
        ),
    ] = None
    top_k: Annotated[int | None, Flag("Keep only the top K classes or scores.", "K", least=1)] = (
        None
    )
    keep_state: Annotated[bool, Flag("Carry the state from one sample to the next.")] = False
    samples: SampleLimit = None
    resize: Resize = "crop"
    function: Function = None
    backend: Backend = "torch"
    device: Device = "cpu"
    compute_units: ComputeUnits = "auto"


@dataclass(frozen=True)
class Compare(Request):
    command = ("coreml-run", "compare")

    reference: Annotated[
        PackageLike,
        Flag(
            "The reference: a checkpoint (Hub id, folder or .safetensors file), an .mlpackage, a "
            "bundle folder, or - for the previous step's output.",
            "MODEL",
            argument=True,
            role="reference",
        ),
    ]
    candidate: Annotated[
        PackageLike | None,
        Flag(
            "The package to measure. Without it, the first is compared with itself in float32, or "
            "under --backend coreml, Apple's runtime with PyTorch.",
            "PKG",
            argument=True,
            role="model",
        ),
    ] = None
    _: KW_ONLY
    data: Annotated[
        StrPath | Samples | TaskFile | None,
        Flag(
            f"{DATA_HELP} For a checkpoint: rows, or else built-in text. Rows from "
            "`calib-data build --label-column` or `--search`, and chats, add a task metric. So do "
            "a file of queries with their passages, a BEIR folder, and `tokens` with `ner_tags`.",
            "FILE",
            role="evaluation",
        ),
    ] = None
    tolerance: Annotated[
        float | None,
        Flag("The relative error that counts as parting. Default: 0.05.", "X", least=0),
    ] = None
    max_kl: MaxKl = None
    min_cosine: MinCosine = None
    max_error: Annotated[
        float | None, Flag("Exit with 3 above this relative error.", "X", least=0)
    ] = None
    max_drop: MaxDrop = None
    query_prompt: QueryPrompt = None
    passage_prompt: PassagePrompt = None
    samples: SampleLimit = None
    resize: Resize = "crop"
    function: Function = None
    backend: Backend = "torch"
    device: Device = "cpu"
    compute_units: ComputeUnits = "auto"
