"""Generate text from a saved bundle."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers.decoders import DecodeStream

import coreml_run
from ckpt_run.tokenizer.chat import load_template
from ckpt_run.tokenizer.loading import ModelTokenizer
from coreml_export_llm.options import Backend, ComputeUnits, Sampling
from manifest_common import ToolError, UsageError
from manifest_common.artifacts.inputs import resolve_path
from manifest_common.disk.files import StrPath
from manifest_common.model.source import ModelSource
from manifest_common.terminal import console

_METADATA: Mapping[str, Any] = {
    "sequence_length": int,
    "vocab_size": int,
    "eos_token_ids": list,
    "rope_switch_length": int | None,
}


def generate(
    bundle: StrPath,
    prompt: str,
    sampling: Sampling | None = None,
    *,
    system: str | None = None,
    chat: bool = True,
    backend: Backend = "torch",
    compute_units: ComputeUnits = "all",
) -> Iterator[str]:
    """The answer to ``prompt``, piece by piece. With no chat template, its continuation."""
    coreml_run.check_backend(backend, compute_units=compute_units)
    found = coreml_run.read_bundle(resolve_path(bundle))
    if found.tokenizer_dir is None:
        raise ToolError(f"{found.path} has no tokenizer folder; give a bundle that export wrote")
    for key, kind in _METADATA.items():
        if not isinstance(found.metadata.get(key), kind):
            raise ToolError(f"{found.path}/metadata.json has no valid {key}; export it again")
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
    model = coreml_run.load(found.path, backend=backend, compute_units=compute_units)
    session = coreml_run.Session(model)
    tokens = _continue(session, found.metadata, ids, sampling or Sampling())
    return _pieces(tokenizer, ids, tokens)


def _pieces(tokenizer: ModelTokenizer, prompt: list[int], tokens: Iterator[int]) -> Iterator[str]:
    stream, held = DecodeStream(prompt, skip_special_tokens=True), []
    for token in tokens:
        held.append(token)
        if piece := stream.step(tokenizer.backend, token):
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
    return list(tokenizer.backend.encode(text, add_special_tokens=False).ids)  # it has its own BOS


def _continue(
    session: Any, metadata: Mapping[str, Any], prompt: list[int], sampling: Sampling
) -> Iterator[int]:
    random = np.random.default_rng(sampling.seed)
    switch, ids = metadata.get("rope_switch_length"), list(prompt)
    for _ in range(sampling.max_new_tokens):
        if len(ids) > session.context:
            console.note(f"Stopped at the end of the {session.context}-token context.")
            return
        if switch and session.position <= switch < len(ids):
            session.reset()  # the cached keys were turned by LongRoPE's short frequencies
        # A table padded past the tokenizer has rows that are no token.
        logits = session.feed(ids[session.position :])[-1, : metadata["vocab_size"]]
        if np.isnan(logits).any() or not np.isfinite(logits.max()):
            raise ToolError("the package gave NaN or infinity; export with --calib rows like this")
        token = pick(logits, sampling, random)
        if token in metadata["eos_token_ids"]:
            return
        ids.append(token)
        yield token


def pick(logits: NDArray[Any], sampling: Sampling, random: np.random.Generator) -> int:
    if not sampling.temperature:
        return int(logits.argmax())
    order = np.argsort(-logits, kind="stable")[: sampling.top_k]
    weights = np.exp((logits[order].astype(np.float64) - logits.max()) / sampling.temperature)
    kept = np.searchsorted(np.cumsum(weights), sampling.top_p * weights.sum()) + 1
    return int(random.choice(order[:kept], p=weights[:kept] / weights[:kept].sum()))
