"""The tokenizer's files, as Apple's engine must find them."""

import json
from typing import Any

import jinja2

from ckpt_run.tokenizer.bundling import TOKEN_DECODER
from ckpt_run.tokenizer.chat import load_template
from ckpt_run.tokenizer.loading import ModelTokenizer
from ckpt_run.tokenizer.settings import TEMPLATE_FILES
from coreml_run.mlpackage.package import Package
from coreml_run.publishing.bundles import carried_tokenizer
from coreml_to_coreai.planning.source import is_language_model
from manifest_common import ToolError
from manifest_common.model.layout import matching
from manifest_common.model.source import ModelSource

_CONFIG = "tokenizer_config.json"
_BARE_TAGS = {"block_begin": "{%", "block_end": "%}", "variable_begin": "{{", "variable_end": "}}"}
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})
# Without tools, transformers passes None, and swift-transformers nothing.
_NO_TOOLS = "{% if tools is not defined %}{% set tools = none %}{% endif %}"


def tokenizer_files(package: Package) -> dict[str, bytes]:
    bundle = package.bundle
    if not (bundle and bundle.tokenizer_dir):
        return {}
    files = carried_tokenizer(bundle)
    files.pop(TOKEN_DECODER, None)
    if not is_language_model(package):
        return files

    tokenizer = ModelTokenizer(ModelSource(bundle.tokenizer_dir))
    config = json.loads(files[_CONFIG])
    # The engine ends a reply at each of these, and beside them knows only a few usual ones. So the
    # list must have each of the model's stop tokens, and no mark of a tool call or a thought.
    stops = map(tokenizer.backend.id_to_token, bundle.metadata.get("eos_token_ids") or ())
    config["additional_special_tokens"] = [token for token in stops if token is not None]
    if templates := _templates(tokenizer):
        config["chat_template"] = templates
        for name in matching(list(files), TEMPLATE_FILES):  # they would overrule it
            del files[name]
    return files | {_CONFIG: json.dumps(config, indent=2).encode() + b"\n"}


def _templates(tokenizer: ModelTokenizer) -> Any:
    """One as text, or two as a list, which alone lets swift-transformers find the one for tools."""
    found = []
    for name in ("default", "tool_use"):
        if template := load_template(tokenizer, name=name):
            found.append({"name": name, "template": plain_template(template.source_for_text)})
    return found[0]["template"] if [each["name"] for each in found] == ["default"] else found


def plain_template(source: str) -> str:
    """A template that prints the same, and has no whitespace between its tags.

    The engine renders with swift-jinja, which trims whitespace otherwise than transformers does.
    So each text is trimmed here, and becomes a string.
    """
    parts = [_NO_TOOLS]
    try:
        for _, kind, text in jinja2.Environment(trim_blocks=True, lstrip_blocks=True).lex(source):
            if kind == "data":
                parts.append(f'{{{{ "{text.translate(_ESCAPES)}" }}}}')
            elif not kind.startswith(("comment", "raw")):
                parts.append(_BARE_TAGS.get(kind, text))
    except jinja2.TemplateSyntaxError as error:
        raise ToolError(f"the chat template is broken: {error}") from error
    return "".join(parts)
