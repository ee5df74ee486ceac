"""A language model's bundle: its metadata and its packages."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

from ckpt_run.abilities import read_abilities
from ckpt_run.model.bundles import TOKENIZER_DIR
from ckpt_run.tokenizer.loading import ModelTokenizer
from ckpt_run.tokenizer.marks import read_marks
from coreml_export_llm.bundle import anemll
from coreml_export_llm.program.assembly import Program
from coreml_export_llm.program.export_plan import ExportPlan
from coreml_export_llm.program.interfaces import OUTPUT
from coreml_run.mlpackage import metadata as keys
from coreml_run.mlpackage.parts import META
from coreml_run.mlpackage.saving import save_spec
from coreml_run.publishing import swift

KIND = "bundle"


def bundle_metadata(plan: ExportPlan, name: str, model_id: str, runtime: str) -> dict[str, Any]:
    signature = plan.signature
    metadata: dict[str, Any] = {
        "runtime": runtime,
        "model_id": model_id,
        "bundle_name": name,
        "architecture": plan.arch.model_type,
        "interface": signature.interface,
        "weights": plan.policy.weights,
        "minimum_os": f"iOS{plan.opset}",
        "requires_compiled_model": True,
        "sequence_length": signature.context,
        "max_query_length": signature.max_query,
        "rope_switch_length": plan.arch.rope_switch(signature.context),
        "input_names": list(signature.inputs),
        "state_names": list(signature.states),
        "output_name": OUTPUT,
        "logits": signature.logits,
        "logits_width": plan.arch.vocab,
        "vocab_size": plan.tokenizer.vocab_size,
        "tokenizer_dir": "." if plan.is_split else TOKENIZER_DIR,
        "bos_token_id": plan.special.bos,
        "eos_token_ids": list(plan.special.eos),
        "pad_token_id": plan.special.pad,
        "special_tokens": plan.tokenizer.single.specials,
    }
    if not plan.is_split:
        metadata |= swift.tokenizer_metadata(plan.tokenizer)
    if plan.settings:
        metadata["generation"] = plan.settings
    if chat := _chat_metadata(plan.tokenizer):
        metadata["chat"] = chat
    return metadata


def _chat_metadata(tokenizer: ModelTokenizer) -> dict[str, Any] | None:
    """What a client needs to know of the chat template, so that it need not probe it."""
    can = read_abilities(tokenizer)
    if can.chat is None:
        return None
    marks = read_marks(tokenizer, can.tools or can.chat)
    return {
        "takes_tools": can.tools is not None,
        "thinking_switch": can.thinking,
        "content_parts": can.chat.needs_parts,
        "closing": can.chat.closing if tokenizer.end_of_turn is None else "",
        **asdict(marks),
        "mark_token_ids": list(marks.mark_token_ids),
    }


def package_metadata(plan: ExportPlan, tokenizer_id: str) -> dict[str, str]:
    """What a package says about itself once it is taken out of its bundle."""
    values = {
        "co.huggingface.exporters.name": tokenizer_id,
        "corefit.weights": plan.policy.weights,
        keys.INTERFACE: plan.signature.interface,
        keys.LOGITS: "last" if plan.signature.logits == "last" else None,
        keys.CONTEXT: plan.signature.context,
        keys.MAX_QUERY: plan.signature.max_query,
        keys.TOKENIZER: plan.tokenizer.fingerprint,
        keys.VOCAB_SIZE: plan.arch.vocab,
        keys.PAD_ID: plan.special.pad,
    }
    return {key: str(value) for key, value in values.items() if value is not None}


def write_packages(
    plan: ExportPlan, program: Program, folder: Path, name: str, tokenizer_id: str
) -> None:
    """The one package, or the parts and ``meta.yaml``."""
    files, shared = program.files, package_metadata(plan, tokenizer_id)
    stems, described = [name], [shared]
    if program.meta:
        meta = anemll.named(program.meta, name)
        (folder / META).write_bytes(anemll.meta_text(meta).encode())
        del shared[keys.INTERFACE]  # which no part has by itself
        roles = ["embeddings"] + ["layers"] * meta.num_chunks + ["head"]
        stems, described = meta.stems, [shared | {keys.PART: role} for role in roles]
    for file, stem, values in zip(files, stems, described, strict=True):
        file.spec.description.metadata.userDefined.update(values)
        save_spec(file.spec, folder / f"{stem}.mlpackage", file.weights)
