"""The part of a bundle's model card that says how to call it."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from typing import Any

from ckpt_run.tokenizer.loading import ModelTokenizer
from coreml_export_llm.bundle import anemll, swift
from coreml_run.publishing.swift import LIBRARY, SYSTEMS

_TURN = """\
let chat = try await Chat(bundle: bundle)
let answer = try await chat.reply(to: "Hello") { soFar in print(soFar) }
"""


def usage(metadata: Mapping[str, Any], tokenizer: ModelTokenizer) -> str:
    name = metadata["bundle_name"]  # already limited to letters, digits and " .-_"
    facts = [
        f"Interface: {metadata['interface']}, for {SYSTEMS[metadata['minimum_os']]} and later",
        f"Weights: {metadata['weights']}",
        f"Context: {metadata['sequence_length']} tokens",
        f"Stop at these token ids: {', '.join(map(str, metadata['eos_token_ids'])) or 'none'}",
    ]
    if metadata["interface"] == "anemll":
        return anemll.usage("".join(f"- {fact}\n" for fact in facts))
    if metadata.get("logits") == "last":
        facts.append("The output has one row: the logits of a call's last token")
    if settings := metadata.get("generation"):
        facts.append(f"Decode as `generation` in `metadata.json` says: {', '.join(settings)}")
        if others := [key for key in settings if key not in swift.APPLIED]:
            facts.append(f"Of those, the Swift below leaves out: {', '.join(others)}")
    if switch := metadata["rope_switch_length"]:
        facts.append(
            f"LongRoPE: once the text passes {switch} tokens, feed all of it again at once"
        )
    return (
        "## Use\n\n"
        "A Core ML language model. `metadata.json` describes it, and `tokenizer/` holds its "
        "tokenizer.\n`coreml-export-llm chat` on this folder tries it, on Linux too.\n\n"
        + "".join(f"- {fact}\n" for fact in facts)
        + f"\nIf `{name}.mlmodelc` is not here yet, run `coreml-export-llm compile` on this "
        "folder, on any Mac.\nWith Xcode, this does it inside the folder:\n\n"
        f"```sh\nxcrun coremlc compile {shlex.quote(f'{name}.mlpackage')} .\n```\n\n"
        "This class needs the products `Transformers` and `Hub` of "
        f"{LIBRARY}.\nIt was written against that version's source, and has not been compiled.\n\n"
        f"```swift\n{swift.chat_class(metadata, tokenizer)}\n{_TURN}```\n"
    )
