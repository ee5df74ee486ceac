"""The part of a bundle's model card that says how to call it."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from typing import Any

from coreml_export_llm.bundle import anemll
from coreml_run.publishing import swift

# The decoding settings that the Swift package applies.
SWIFT_SETTINGS = (
    "do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty",
    "no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens",
    "min_length", "min_new_tokens", "max_length", "max_new_tokens", "stop_strings",
)  # fmt: skip
_EXAMPLE = """\
let chat = try await Chat(bundle: bundle)
for try await soFar in chat.stream(to: "Hello") { print(soFar.text) }
"""


def usage(metadata: Mapping[str, Any]) -> str:
    name = metadata["bundle_name"]  # already limited to letters, digits and " .-_"
    systems = swift.SYSTEMS[metadata["minimum_os"]]
    facts = [
        f"Interface: {metadata['interface']}, for {systems} and later",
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
        if others := [key for key in settings if key not in SWIFT_SETTINGS]:
            facts.append(f"The Swift package refuses, until you remove them: {', '.join(others)}")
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
        f"{swift.usage(metadata, _EXAMPLE)}\n"
    )
