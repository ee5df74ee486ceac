"""Generate text from a saved bundle."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from tokenizers.decoders import DecodeStream

import coreml_run
from ckpt_run.tokenizer.chat import load_template
from ckpt_run.tokenizer.loading import ModelTokenizer
from coreml_export_llm.commands.choosing import Chooser
from coreml_export_llm.options import Backend, ComputeUnits, Sampling
from coreml_export_llm.source import decoding
from manifest_common import ToolError, UsageError
from manifest_common.artifacts.inputs import resolve_path
from manifest_common.disk.files import StrPath
from manifest_common.disk.json_types import wrong_type
from manifest_common.model.source import ModelSource
from manifest_common.terminal import console

_METADATA = {
    "sequence_length": int,
    "vocab_size": int,
    "logits_width": int,
    "eos_token_ids": [int],
    "rope_switch_length": int,
    "generation": dict,
}
_OPTIONAL = ("rope_switch_length", "generation")


def generate(
    bundle: StrPath,
    prompt: str,
    sampling: Sampling | None = None,
    *,
    system: str | None = None,
    chat: bool = True,
    backend: Backend = "torch",
    compute_units: ComputeUnits = "auto",
) -> Iterator[str]:
    """The answer to ``prompt``, piece by piece. With no chat template, its continuation."""
    coreml_run.check_backend(backend, compute_units=compute_units)
    found = coreml_run.read_bundle(resolve_path(bundle))
    if found.tokenizer_dir is None:
        raise ToolError(f"{found.path} has no tokenizer folder; give a bundle that export wrote")
    settings = _settings(found.metadata, f"{found.path}/metadata.json")
    tokenizer = ModelTokenizer(ModelSource(found.tokenizer_dir))
    ids = encode_prompt(tokenizer, prompt, system, chat)
    context = found.metadata["sequence_length"]
    if not ids:
        raise UsageError("the prompt is empty")
    if len(ids) > context:
        raise ToolError(
            f"the prompt has {len(ids)} tokens, and the bundle's context is {context}; "
            "shorten it, or export with a larger --context"
        )
    if max(ids) >= found.metadata["logits_width"]:
        token = tokenizer.backend.id_to_token(max(ids))
        raise ToolError(f"the prompt holds the token {token!r}, for which the model has no weights")
    chooser = Chooser(settings, sampling or Sampling(), ids, found.metadata["eos_token_ids"])
    model = coreml_run.load(found.path, backend=backend, compute_units=compute_units)
    tokens = _continue(coreml_run.Session(model), found.metadata, ids, chooser)
    tokens = _until_stopped(tokenizer, ids, tokens, settings)
    return _pieces(tokenizer, ids, tokens)


def _settings(metadata: Mapping[str, Any], where: str) -> decoding.Settings:
    """The bundle's decoding settings, once all that generation reads is known to be sound."""
    for key, kind in _METADATA.items():
        if (value := metadata.get(key)) is None and key in _OPTIONAL:
            continue
        if (
            value is None
            or wrong_type({key: value}, _METADATA)
            or (kind is int and value < 1)
            or (kind == [int] and not all(0 <= i < metadata["logits_width"] for i in value))
        ):
            raise ToolError(f"{where} has no valid {key}; export it again")
    given = metadata.get("generation") or {}
    if unknown := sorted(given.keys() - {*decoding.APPLIED, *decoding.REFUSED}):
        raise ToolError(
            f"{where} has the unknown decoding setting {unknown[0]!r}; upgrade this tool"
        )
    settings = decoding.checked(given, metadata["logits_width"], where)
    if refused := decoding.refused(settings):
        raise ToolError(
            f"the model is meant to be decoded with {refused[0]}, which generate cannot do; "
            f"to go without it, remove it from the model's {decoding.FILE} and export again"
        )
    return settings


def _until_stopped(
    tokenizer: ModelTokenizer, prompt: list[int], tokens: Iterator[int], settings: decoding.Settings
) -> Iterator[int]:
    """Up to the token that completes a stop string, or that passes the model's time limit."""
    stops = settings.get("stop_strings", [])
    stops = [stops] if isinstance(stops, str) else stops
    ids, deadline = list(prompt), time.monotonic() + settings.get("max_time", math.inf)

    def stops_so_far() -> int:
        return sum(map(tokenizer.decode(ids).count, stops)) if stops else 0

    before = stops_so_far()
    for token in tokens:
        yield token
        ids.append(token)
        if stops_so_far() > before or time.monotonic() > deadline:
            return


def _pieces(tokenizer: ModelTokenizer, prompt: list[int], tokens: Iterator[int]) -> Iterator[str]:
    stream, held = DecodeStream(prompt, skip_special_tokens=True), []
    for token in tokens:
        held.append(token)
        try:
            piece = stream.step(tokenizer.backend, token)
        except Exception:  # all that it raises, if a stray byte spoils the bytes already shown
            stream, piece = DecodeStream([token], True), tokenizer.backend.decode(held)
        if piece:
            held.clear()
            yield piece
    if rest := tokenizer.backend.decode(held):  # the answer ends inside a character
        yield rest


def encode_prompt(
    tokenizer: ModelTokenizer, prompt: str, system: str | None, chat: bool
) -> list[int]:
    try:
        f"{system}{prompt}".encode()
    except UnicodeEncodeError:
        raise UsageError("the prompt is not valid UTF-8; check the terminal's encoding") from None
    template = load_template(tokenizer) if chat else None
    if template is None:
        if system is not None:
            raise UsageError("--system needs a chat template, and none is in use")
        return list(tokenizer.backend.encode(prompt).ids)
    messages = [{"role": "system", "content": system}] if system is not None else []
    messages.append({"role": "user", "content": prompt})
    text = template.text(messages, add_generation_prompt=True, today=True)
    return tokenizer.encode(text)  # it has its own BOS


def _continue(
    session: Any, metadata: Mapping[str, Any], prompt: list[int], chooser: Chooser
) -> Iterator[int]:
    switch, ids = metadata.get("rope_switch_length"), list(prompt)
    for _ in range(chooser.new_tokens):
        if len(ids) > session.context:
            console.note(f"Stopped at the end of the {session.context}-token context.")
            return
        if switch and session.position <= switch < len(ids):
            session.reset()  # the cached keys were turned by LongRoPE's short frequencies
        (last,) = deque(session.slabs(ids[session.position :]), maxlen=1)
        logits = np.array(last[-1])
        if len(logits) != metadata["logits_width"]:
            raise ToolError("metadata.json has no valid logits_width; export it again")
        # A table may have rows that are no token. A model's own settings are followed exactly as
        # transformers follows them, and it leaves those rows in.
        if not metadata.get("generation"):
            logits[metadata["vocab_size"] :] = -np.inf
        if np.isnan(logits).any() or not np.isfinite(logits.max()):
            raise ToolError("the package gave NaN or infinity; export with --calib rows like this")
        token = chooser.pick(ids, logits)
        if token in metadata["eos_token_ids"]:
            return
        ids.append(token)
        yield token
