"""An anemll bundle's names, its ``meta.yaml`` and its README."""

from __future__ import annotations

import re
from dataclasses import asdict, replace

from coreml_run.mlpackage.parts import META, Meta

_VERSION = "0.3.4"  # of the clients' contract
_RESERVED = re.compile(r"_lut|_chunk|ffn|embeddings|lm_head")  # the clients search names for these
_NOT_TEXT = re.compile(r"[^a-z].*|y|n|yes|no|on|off|true|false|null|none|")  # to YAML, unquoted


def named(meta: Meta, name: str) -> Meta:
    """With a prefix that every client takes: the app reads only letters, digits and `_`."""
    prefix = "_".join(re.findall(r"[a-z0-9]+", name.lower()))
    # `gemma3` would select another kind of cache.
    if prefix.startswith("gemma3") or _NOT_TEXT.fullmatch(prefix):
        prefix = f"model_{prefix}".rstrip("_")
    return replace(meta, model_prefix="model" if _RESERVED.search(prefix) else prefix)


def meta_text(meta: Meta) -> str:
    """The app also scans this by line, so it has block style, and no quotes or comments."""
    embeddings, first_chunk, *_, head = (f"{stem}.mlmodelc" for stem in meta.stems)
    values = {key: value or "none" for key, value in asdict(meta).items()}
    values |= {"embeddings": embeddings, "ffn": first_chunk, "lm_head": head}
    values["prefill_dynamic_slice"] = "true"  # or 0.3.5 feeds a prompt token by token
    lines = [
        "model_info:",
        f"  name: {meta.model_prefix}",
        f"  version: {_VERSION}",
        "  parameters:",
    ]
    return "\n".join([*lines, *(f"    {key}: {value}" for key, value in values.items()), ""])


def usage(facts: str) -> str:
    """The part of the bundle's README that says how to run it."""
    return f"""\
## Use

A language model for the Neural Engine, in the layout that the apps and clients of
[ANEMLL](https://github.com/Anemll/Anemll) load. For an app of your own, use its Swift library,
since this bundle has no `swift/`. Placement and speed have not been measured on a device.

{facts}
The clients need each part as an `.mlmodelc`. If those are not here yet, run
`coreml-export-llm compile` on this folder, on any Mac. With Xcode, this does it inside the folder:

```sh
for part in *.mlpackage; do xcrun coremlc compile "$part" .; done
```

Then import the folder in ANEMLL's app, or run this in a checkout of ANEMLL, with transformers 4:

```sh
python tests/chat.py --meta FOLDER/{META}
```
"""
