"""Decide what to convert, from the config files and the names of the tensors."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from ckpt_run.format.metadata import has_info, read_info
from ckpt_run.model import facts
from ckpt_run.model.opening import open_model
from ckpt_run.model.pooling import Pooling, read_pooling
from ckpt_run.model.text_settings import (
    TextSettings,
    default_length,
    read_prompts,
    read_text_settings,
)
from coreml_run.mlpackage.metadata import ANSWER_OUTPUTS
from coreml_w8a8.encoders.families import DECODERS, FAMILIES, Family
from manifest_common import Checkpoint, ToolError, UsageError
from manifest_common.model.source import ModelSource
from manifest_common.terminal import console

if TYPE_CHECKING:
    from coreml_w8a8.encoders.carrying import Carried

Task = Literal["answer", "classify", "classify-tokens", "embed"]
Target = Literal["gpu", "neural-engine"]

# Every call pays for the whole length, and attention for its square.
LONGEST_DEFAULT = 2048
_MOST_LENGTHS = 128  # Core ML's limit on enumerated shapes
# Old buffers, and what pretraining leaves behind.
_SPARE = re.compile(
    r"(\w+\.)?(embeddings\.(position|token_type)_ids|pooler\.dense\.\w+)"
    r"|(cls\.(predictions|seq_relationship)|lm_head)\..+"
)
_BODY = re.compile(r"(\w+\.)?(embeddings|encoder|transformer|layers|final_norm)\..+")


@dataclass(frozen=True)
class EncoderPlan:
    checkpoint: Checkpoint
    family: Family | None
    """None for an embedder with a language model's network."""
    task: Task
    drops_heads: bool
    """The user asked for the encoder alone."""
    lengths: tuple[int, ...]
    """In rising order."""
    token_types: int
    pooling: Pooling
    text: TextSettings
    prompts: dict[str, str]
    target: Target | None
    carried: Carried

    @property
    def for_engine(self) -> bool:
        return self.target == "neural-engine"

    @property
    def input_names(self) -> tuple[str, ...]:
        names = ("input_ids", "attention_mask")
        return (*names, "token_type_ids") if self.token_types > 1 else names

    @property
    def output_names(self) -> tuple[str, ...]:
        return {"embed": ("embedding",), "answer": ANSWER_OUTPUTS}.get(self.task, ("logits",))

    @property
    def opset(self) -> int:
        """Before iOS 18, only one of a model's inputs may have enumerated shapes."""
        return 18 if len(self.lengths) > 1 or self.carried.needs_ios18 else 17

    @property
    def minimum_os(self) -> str:
        return f"iOS{self.opset}"


def parse_lengths(given: int | str | Sequence[int] | None) -> tuple[int, ...]:
    """`--seq-len`, sorted. Empty if it is not given."""
    if given is None:
        return ()
    items = given.split(",") if isinstance(given, str) else given
    words = [str(item).strip() for item in (items if isinstance(items, Sequence) else [items])]
    if not words or not all(re.fullmatch("[0-9]{1,9}", word) for word in words):
        raise UsageError(f"--seq-len takes a length or several, as in 32,64,128, not {given!r:.60}")
    if len(lengths := sorted(set(map(int, words)))) > _MOST_LENGTHS:
        raise UsageError(
            f"--seq-len has {len(lengths):,} lengths, and Core ML takes {_MOST_LENGTHS}"
        )
    return tuple(lengths)


def plan_encoder(
    source: ModelSource, asked: Task | None, lengths: tuple[int, ...], target: Target | None
) -> EncoderPlan:
    """Weights are fetched only once the config files are found fit."""
    # These need the `convert` extra.
    from coreml_w8a8.encoders.carrying import find_carried
    from coreml_w8a8.encoders.config_rules import require_supported

    config = source.require_config()
    if (kind := config.get("model_type")) not in (known := (*FAMILIES, *DECODERS)):
        raise ToolError(
            f"model type {kind!r} is not a supported encoder ({', '.join(known)}). "
            "Export a causal LM with coreml-export-llm; convert anything else with coremltools, "
            "then quantize that package."
        )
    family, types = FAMILIES.get(kind), 0
    text, pooling = read_text_settings(source), read_pooling(source)
    if family is None:
        _require_embedder(source, config, asked, pooling)
    usual = {"max_position_embeddings": family.max_positions if family else LONGEST_DEFAULT}
    if config.get("quantization_config") and has_info(stored := open_model(source).metadata):
        made_for = read_info(stored)  # what torchao-ckpt made it fit its budget at
        if not lengths and made_for.context:
            lengths = (made_for.context,)
        if not target and made_for.target == "neural-engine":
            target = "neural-engine"
    lengths = _lengths(source, usual | config, lengths)
    if family:
        require_supported(source.name, config, family, lengths[-1])
    if family and family.token_types is not None:
        types = config.get("type_vocab_size", family.token_types)

    checkpoint = open_model(source)
    task = _task(checkpoint, asked, pooled=pooling is not None) if family else "embed"
    if family and task == "answer" and not family.answerer:
        raise UsageError(f"transformers has no question-answering head for {kind} models")
    if asked != "embed":
        checkpoint.require_no_extra_weights()
    if task == "embed" and pooling is None:
        console.note(f"{source.name} has no pooling config; using the mean of the tokens")
    if task != "embed" or pooling is None:
        pooling = Pooling()
    prompts, table = read_prompts(source), family.words if family else "embed_tokens"
    carried = find_carried(checkpoint, target == "neural-engine", table)
    return EncoderPlan(
        checkpoint,
        family,
        task,
        asked == "embed",
        lengths,
        types,
        pooling,
        text,
        prompts,
        target,
        carried,
    )


def _require_embedder(
    source: ModelSource, config: dict[str, Any], asked: Task | None, pooling: Pooling | None
) -> None:
    """No pooling is a safe guess for a decoder: some take the last token, and some the mean."""
    if pooling is None or asked not in (None, "embed"):
        raise ToolError(
            f"a {config['model_type']} model is converted only as an embedder, which takes a "
            "modules.json with its pooling. Save it with sentence-transformers, or export a "
            "causal LM with coreml-export-llm"
        )
    from coreml_export_llm import DecoderBody

    DecoderBody.check(config)


def _task(checkpoint: Checkpoint, asked: Task | None, pooled: bool) -> Task:
    name = checkpoint.source.name
    architecture = (checkpoint.require_config().get("architectures") or ["Model"])[0]
    saved = facts.head_task(architecture)
    if saved and asked not in (None, "embed", saved):
        raise UsageError(f"{name} is a {architecture}, so its head is for --task {saved}")
    if asked:
        return asked
    # A head that was tuned from an embedder may still have that one's modules beside it.
    has_head = any(key.startswith(("classifier.", "qa_outputs.")) for key in checkpoint.tensors)
    if saved and (has_head or not pooled):
        if pooled:
            console.note(
                f"converting the {architecture}; --task embed follows modules.json instead"
            )
        return saved
    if pooled or "For" not in architecture:
        return "embed"
    raise ToolError(
        f"{name} is a {architecture}, whose head cannot be converted; "
        "pass --task embed to convert the encoder under it"
    )


def _lengths(
    source: ModelSource, config: dict[str, Any], asked: tuple[int, ...]
) -> tuple[int, ...]:
    limit = facts.positions(config) or 0
    if limit < 2:
        raise ToolError(f"{source.name}: max_position_embeddings leaves no room for two tokens")
    for length in asked:
        if not 2 <= length <= limit:
            raise UsageError(
                f"--seq-len must be between 2 and {limit} for {source.name}, not {length}"
            )
    if asked:
        return asked
    if (length := min(default_length(source), limit)) > LONGEST_DEFAULT:
        raise UsageError(
            f"{source.name} has a max_seq_length of {length:,}, and a package computes all its "
            "positions in every call; give --seq-len with the length that your texts need"
        )
    return (length,)


def require_all_used(
    plan: EncoderPlan, keys: Iterable[str], target: Callable[[str], str | None]
) -> None:
    """Refuse a stored tensor that the package would lack. `target` says where each one loads."""
    name = plan.checkpoint.source.name
    seen: dict[str, str] = {}
    for key in keys:
        if (loaded := target(key)) and seen.setdefault(loaded, key) != key:
            raise ToolError(f"{name} holds {loaded} twice, as {seen[loaded]} and {key}; remove one")
        if (
            loaded
            or _SPARE.fullmatch(key)
            or (plan.family and re.fullmatch(plan.family.spare, key))
        ):
            continue
        if _BODY.fullmatch(key):
            raise ToolError(
                f"{name} holds {key}, which config.json has no place for; "
                "correct the config, or remove the tensor"
            )
        if not plan.drops_heads:
            raise ToolError(
                f"{name} holds {key}, a trained head that the package would lack; name the head's "
                "--task, or pass --task embed to convert the encoder without it"
            )
