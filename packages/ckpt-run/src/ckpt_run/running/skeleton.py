"""A transformers model without weights, and how a checkpoint's tensors would load into it.

This is the one module that touches transformers' loading internals.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from ckpt_run.format.records import some
from ckpt_run.format.schemes import Shape
from ckpt_run.model import facts
from ckpt_run.running.modules import parameter_names
from ckpt_run.running.quiet import quiet_libraries
from manifest_common import Checkpoint, ToolError

with quiet_libraries():
    import transformers
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.modeling_utils import LoadStateDictConfig

_CLASSES = {
    "causal": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "classify": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "classify-tokens": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "answer": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    "embed": "MODEL_MAPPING",
}


class UnknownModelError(ToolError):
    """transformers has no class for a checkpoint."""


def read_config(checkpoint: Checkpoint) -> Any:
    """The config as transformers reads it, less quantization and what only steers a call."""
    name, settings = checkpoint.source.name, deepcopy(checkpoint.config or {})
    model_type = settings.get("model_type")
    if not isinstance(model_type, str):
        raise UnknownModelError(f"{name} has no config.json with a model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        raise UnknownModelError(
            f"transformers {transformers.__version__} does not know the model type {model_type!r}, "
            "and a checkpoint's own code is never run"
        )
    if model_type == "mistral" and settings.get("layer_types"):  # as AutoConfig has it
        model_type = settings["model_type"] = "ministral"
    for part in (settings, *(v for v in settings.values() if isinstance(v, dict))):
        for key in ("quantization_config", "return_dict", "torchscript", "output_attentions"):
            part.pop(key, None)
        part.pop("chunk_size_feed_forward", None)  # it only fits lengths that it divides
        pad, vocabulary = facts.size_of(part, "pad_token_id"), facts.vocabulary(part)
        if pad and vocabulary and pad >= vocabulary:  # it changes no output
            part["pad_token_id"] = None
    config_class = transformers.CONFIG_MAPPING[model_type]
    try:
        # Not from the file, which transformers cannot read if an editor gave it a byte-order mark.
        config = config_class.from_dict(config_class._decode_special_floats(settings))
    except Exception as error:  # each config class validates in its own way
        raise ToolError(f"{name}: transformers rejects config.json: {error}") from error
    # A config can name kernels on the Hub here, which would be downloaded and run.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)  # sdpa cannot cap
    config._attn_implementation, config._experts_implementation = "eager" if capped else None, None
    return config


def _model_class(config: Any, task: str | None) -> Any:
    """The class that a checkpoint was saved from, or the one for `task`."""
    listed = [getattr(transformers, str(name), None) for name in config.architectures or ()]
    if task:  # of a multimodal model, the causal class may take only the text config
        listed = [c for c in listed if task == "causal" and hasattr(c, "generate")]
    tasks = [task] if task else ["causal", "embed"]
    if not task and type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        tasks = tasks if getattr(config, "is_decoder", False) else ["embed"]
    for found in (
        *listed,
        *(getattr(transformers, _CLASSES[t]).get(type(config), None) for t in tasks),
    ):
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    raise UnknownModelError(
        f"transformers has no {task or 'model'} class for the model type {config.model_type!r}"
    )


class Skeleton:
    """`model` has its parameters on the meta device. `body` is its text part, without the head.

    The pattern `towers` matches the names in its vision or audio parts, which text does not run.
    """

    def __init__(self, model_class: Any, config: Any, dtype: torch.dtype = torch.float32) -> None:
        with torch.device("meta"):
            self.model = model_class._from_config(config, dtype=dtype).eval()
        self.dtype, self.ties = dtype, parameter_names(self.model)
        self.has_tied_head = any(len(names) > 1 for names in self.ties.values())
        base = self.model.base_model
        self.body = getattr(base, "language_model", None) or getattr(base, "decoder", None) or base
        paths = {module: re.escape(path) for path, module in self.model.named_modules()}
        self.towers = "$^" if self.body is base else rf"^(?!{paths[self.body]}\.){paths[base]}"
        self._state = self.model.state_dict()
        rules = get_model_conversion_mapping(self.model)
        self._renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]

    @classmethod
    def of(
        cls, checkpoint: Checkpoint, task: str | None = None, dtype: torch.dtype = torch.float32
    ) -> "Skeleton":
        config = read_config(checkpoint)
        model_class = _model_class(config, task)
        try:
            skeleton = cls(model_class, config, dtype)
        except Exception as error:  # model code fails in its own ways on an unsound config
            raise ToolError(
                f"{checkpoint.source.name}: {model_class.__name__} cannot be built from "
                f"config.json: {error}"
            ) from error
        # Embedders are often saved without a head, and name the pretrained class or their own.
        guessed = model_class.__name__ not in (config.architectures or ())
        unsure = guessed or checkpoint.is_pooled_decoder
        headless = unsure and skeleton.model.can_generate() and not skeleton.has_tied_head
        if not task and (headless or model_class.__name__.endswith(("MaskedLM", "PreTraining"))):
            names = filter(None, map(skeleton.target, checkpoint.tensors))
            if all(name.startswith(f"{skeleton.model.base_model_prefix}.") for name in names):
                return cls.of(checkpoint, "embed", dtype)
        return skeleton

    def _resolve(self, key: str) -> tuple[str, bool]:
        prefix = self.model.base_model_prefix
        name, converter = loading.rename_source_key(
            key, self._renamings, self._converters, prefix, self._state
        )
        if name not in self._state and key in self._state:
            return key, False
        return name, converter is not None

    def target(self, key: str) -> str | None:
        """The parameter or buffer that a stored tensor loads into, if any."""
        name, _ = self._resolve(key)
        return name if name in self._state else None

    def rearranges(self, key: str) -> bool:
        """Whether a stored tensor is fused, split or transposed on its way in."""
        return self._resolve(key)[1]

    def ignores(self, key: str) -> bool:
        """Whether the class expects checkpoints to hold a tensor that it has no use for."""
        patterns = self.model._keys_to_ignore_on_load_unexpected or ()
        return any(re.search(pattern, key) for pattern in patterns)

    def renamed(self, key: str) -> str:
        return str(loading.rename_source_key(key, self._renamings, [])[0])

    def require_complete(
        self, shapes: Mapping[str, Shape], source: str, unused: str = "$^"
    ) -> None:
        """Refuse tensors that transformers would fill in with random values, or not take.

        Names that match the pattern `unused` do not count.
        """
        found, wrong, rearranged = set(), {}, {}
        for key, shape in shapes.items():
            name, converted = self._resolve(key)
            if converted:
                rearranged[key] = torch.empty(shape, device="meta")
            elif name in self._state:
                found.update(self.ties.get(name, [name]))
                if shape != self._state[name].shape:
                    wrong[name] = key, shape
        if rearranged:
            report = self.load(rearranged, torch.device("meta"))
            found |= self._state.keys() - report.missing_keys
            wrong |= {name: (name, tuple(shape)) for name, shape, _ in report.mismatched_keys}
        for name, (key, shape) in wrong.items():
            if not re.search(unused, name):
                raise ToolError(
                    f"{source}: {key} has the shape {list(shape)}, "
                    f"but config.json implies {list(self._state[name].shape)}"
                )
        spared = [unused, *(self.model._keys_to_ignore_on_load_missing or ())]
        if self.model.base_model is self.model:  # sentence encoders do not use their pooler
            spared.append(r"^pooler\.")
        absent = [n for n in self._state if n not in found and not re.search("|".join(spared), n)]
        if absent:
            raise ToolError(
                f"{source} lacks tensors of {type(self.model).__name__}: {some(absent)} "
                f"{'is' if len(absent) == 1 else 'are'} missing"
            )

    def load(self, tensors: Mapping[str, Tensor], device: torch.device) -> Any:
        """Load some stored tensors, renaming and fusing them as `from_pretrained` would."""
        options = LoadStateDictConfig(
            device_map={"": device},
            dtype=self.dtype,
            weight_mapping=get_model_conversion_mapping(self.model),
        )
        with no_progress_bars():
            loaded = loading.convert_and_load_state_dict_in_model(
                self.model, dict(tensors), options
            )
        return loaded[0]


@contextmanager
def no_progress_bars() -> Iterator[None]:
    previous = transformers.logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(previous)
