"""Whether an embedder's texts can be tokenized as they are.

sentence-transformers sends them through the tokenizer's chat template if it saved the model with
the `message` modality, which it does by itself for a model built on such a tokenizer.
"""

from itertools import product
from typing import Any

from ckpt_run.model.text_settings import (
    TextSettings,
    read_prompts,
    read_text_settings,
    transformer_config,
)
from ckpt_run.tokenizer import sandbox
from ckpt_run.tokenizer.chat import load_template
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common import ToolError

_TEXTS = ("Some text", ' Two "lines", <b> & spaces.\nEnd ')
_TASKS: tuple[dict[str, str], ...] = ({}, {"task": "query"}, {"task": "document"})


def plain_text_settings(tokenizer: ModelTokenizer) -> TextSettings:
    """The folder's settings. Refuses a model whose template gives other tokens than plain text."""
    source = tokenizer.source
    settings = read_text_settings(source)
    if settings.message_format is None or not (template := load_template(tokenizer)):
        return settings

    def message(role: str, text: str) -> dict[str, Any]:
        parts = [{"type": "text", "text": text}]
        return {"role": role, "content": text if settings.message_format == "flat" else parts}

    prompts = dict.fromkeys(("", *read_prompts(source).values()))
    for prompt, text, task in product(prompts, _TEXTS, _TASKS):
        chat = [message("user", text)]
        if prompt:
            chat.insert(0, message("system", prompt))
        variables = {"messages": chat, "add_generation_prompt": False, **task}
        shown = sandbox.render(template.source, tokenizer.named_tokens | variables)
        if tokenizer.encode(shown) != tokenizer.backend.encode(prompt + text).ids:
            raise ToolError(
                f"{source.name}: sentence-transformers sends this model's texts through its chat "
                "template, which gives other tokens, and only plain text is supported. Remove "
                f'"message" from modality_config in {transformer_config(source)[0]} if the model '
                "was trained on plain text, as Qwen3-Embedding was; if you tuned it with that "
                "setting, remove it and tune again"
            )
    return settings
