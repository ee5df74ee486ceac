"""Generate text from a saved bundle."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

import coreml_run
from coreml_export_llm.options import Backend, ComputeUnits, Sampling
from coreml_export_llm.source.tokenizer import load_tokenizer, read_settings
from manifest_common import ToolError, UsageError
from manifest_common.artifacts.inputs import resolve_path
from manifest_common.disk.files import StrPath, member, read_json_object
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
    tokenizer = load_tokenizer(found.tokenizer_dir)
    ids = encode_prompt(found.tokenizer_dir, tokenizer, prompt, system, chat)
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
    return _decode(tokenizer, ids, _continue(session, found.metadata, ids, sampling or Sampling()))


def encode_prompt(
    folder: Path, tokenizer: Tokenizer, prompt: str, system: str | None, chat: bool
) -> list[int]:
    try:
        f"{system}{prompt}".encode()
    except UnicodeEncodeError:
        raise UsageError("the prompt is not valid UTF-8; check the terminal's encoding") from None
    settings = read_settings(folder)
    template = _chat_template(folder, settings) if chat else None
    if template is None:
        if system is not None:
            raise UsageError("--system needs a chat template, and none is in use")
        return list(tokenizer.encode(prompt).ids)
    from transformers.utils.chat_template_utils import render_jinja_template  # a Jinja sandbox

    messages = [{"role": "system", "content": system}] if system is not None else []
    messages.append({"role": "user", "content": prompt})
    tokens = {key: value for key, value in settings.items() if key.endswith("_token")}
    try:
        (text,), _ = render_jinja_template(
            [messages], chat_template=template, add_generation_prompt=True, **tokens
        )
    except Exception as error:  # a template can raise whatever its expressions do
        raise ToolError(f"the chat template failed: {error}; --raw skips it") from error
    # The template writes its own BOS.
    return list(tokenizer.encode(text, add_special_tokens=False).ids)


def _chat_template(folder: Path, settings: Mapping[str, Any]) -> str | None:
    if (path := member(folder, "chat_template.jinja")).is_file():
        return path.read_text("utf-8-sig")
    template = settings.get("chat_template")
    if template is None and (path := member(folder, "chat_template.json")).is_file():
        template = read_json_object(path).get("chat_template")
    if isinstance(template, list):
        template = next((t.get("template") for t in template if t.get("name") == "default"), None)
    return template if isinstance(template, str) else None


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


def _decode(tokenizer: Tokenizer, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """Text as it becomes final: a character can span tokens, and a space can depend on the last."""
    ids = prompt[-4:]
    shown = len(tokenizer.decode(ids))
    text = ""
    for token in tokens:
        ids.append(token)
        text = tokenizer.decode(ids)
        if len(text) > shown and not text.endswith("\N{REPLACEMENT CHARACTER}"):
            yield text[shown:]
            shown = len(text)
    if text[shown:]:
        yield text[shown:]
