"""Read the activation that sentence-transformers applies to a cross-encoder's logits."""

from typing import Any

from ckpt_run.model.text_settings import MODEL_CONFIG, refuse_setting
from manifest_common.model.layout import CONFIG
from manifest_common.model.source import ModelSource

_ACTIVATIONS = {
    "torch.nn.Identity": None,
    "torch.nn.modules.linear.Identity": None,
    "torch.nn.Sigmoid": "sigmoid",
    "torch.nn.modules.activation.Sigmoid": "sigmoid",
    "torch.nn.Tanh": "tanh",
    "torch.nn.modules.activation.Tanh": "tanh",
}
_KEY, _OLD_KEY = "activation_fn", "sbert_ce_default_activation_function"


def read_activation(source: ModelSource, labels: int) -> str | None:
    """What turns a sequence classifier's logits into its scores: sigmoid, tanh or nothing."""
    config = source.require_config()
    saved = _saved(source, config)
    for file, key, value in saved:
        if value is None:
            continue
        if not isinstance(value, str) or value not in _ACTIVATIONS:
            refuse_setting(source, file, key, value)
        return _ACTIVATIONS[value]
    # The library's default. transformers' pipeline has it too, but not for a regression head.
    plain_regression = not saved and config.get("problem_type") == "regression"
    return "sigmoid" if labels == 1 and not plain_regression else None


def _saved(source: ModelSource, config: dict[str, Any]) -> list[tuple[str, str, Any]]:
    """The file, key and value of each setting that the library looks at, in its order."""
    found = []
    settings = source.read_json(MODEL_CONFIG) or {}
    if source.modules and settings.get("model_type") == "CrossEncoder":
        found.append((MODEL_CONFIG, _KEY, settings.get(_KEY)))
    section = config.get("sentence_transformers", {})
    if not isinstance(section, dict):
        refuse_setting(source, CONFIG, "sentence_transformers", section)
    if _KEY in section:
        found.append((CONFIG, _KEY, section[_KEY]))
    elif _OLD_KEY in config:
        found.append((CONFIG, _OLD_KEY, config[_OLD_KEY]))
    return found
