"""A transformers model without weights, and how a checkpoint's tensors would load into it.

This is the one module that touches transformers' loading internals.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ckpt_run.format.records import stored_name
from manifest_common import Checkpoint, ToolError
from torchao_ckpt.quiet import quiet_libraries
from torchao_ckpt.selection.layers import FUSED_EXPERTS, Layer, Role, layers_of_module

with quiet_libraries():
    import transformers
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.modeling_utils import LoadStateDictConfig


class UnknownModelError(ToolError):
    """transformers has no class for a checkpoint."""


def model_class_and_config(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """The class that a checkpoint was saved from, and its config less any quantization."""
    name = checkpoint.source.name
    model_type = (checkpoint.config or {}).get("model_type")
    if not isinstance(model_type, str):
        raise UnknownModelError(f"{name} has no config.json with a model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        raise UnknownModelError(
            f"transformers {transformers.__version__} does not know the model type {model_type!r}"
        )
    config_class, settings = transformers.CONFIG_MAPPING[model_type], checkpoint.require_config()
    settings = {key: value for key, value in settings.items() if key != "quantization_config"}
    try:
        # Not from the file, which transformers cannot read if an editor gave it a byte-order mark.
        config = config_class.from_dict(config_class._decode_special_floats(deepcopy(settings)))
    except Exception as error:  # each config class validates in its own way
        raise ToolError(f"{name}: transformers rejects config.json: {error}") from error
    # A config can name kernels on the Hub here, which would be downloaded and run.
    config._attn_implementation = config._experts_implementation = None

    candidates = [getattr(transformers, str(listed), None) for listed in config.architectures or ()]
    for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
        candidates.append(mapping.get(type(config), None))
    for candidate in candidates:
        if isinstance(candidate, type) and issubclass(candidate, transformers.PreTrainedModel):
            return candidate, config
    raise UnknownModelError(f"transformers has no model class for the model type {model_type!r}")


class Skeleton:
    """`model` has its parameters on the meta device until `load` fills some in."""

    def __init__(self, model_class: Any, config: Any) -> None:
        with torch.device("meta"):
            self.model = model_class._from_config(config, dtype=torch.float32).eval()
        self._state = self.model.state_dict()
        rules = get_model_conversion_mapping(self.model)
        self._renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Skeleton":
        model_class, config = model_class_and_config(checkpoint)
        try:
            return cls(model_class, config)
        except Exception as error:  # model code fails in its own ways on an unsound config
            raise ToolError(
                f"{checkpoint.source.name}: {model_class.__name__} cannot be built from "
                f"config.json: {error}"
            ) from error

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

    def _loads_quantized(self, key: str) -> bool:
        """Whether the parts of this weight would reach the same module as the weight itself."""
        whole, part = (
            loading.rename_source_key(name, self._renamings, [])[0]
            for name in (key, stored_name(key, "qdata"))
        )
        return not self._resolve(key)[1] and part == stored_name(whole, "qdata")

    def layers(self, checkpoint: Checkpoint) -> list[Layer]:
        """The checkpoint's layers, under their stored names, with the roles that they play here."""
        known = {
            name: layer
            for layer in layers_of_module(self.model)
            for name in (layer.name, *layer.tied)
        }
        stored = {self.target(key): key for key in checkpoint.tensors}
        layers = []
        for key, info in checkpoint.tensors.items():
            if len(info.shape) < 2:
                continue
            name = self.target(key)
            layer = known.get(name or "")
            if layer is None:
                obstacle = "a buffer" if name else f"{type(self.model).__name__} does not use it"
            elif not self._loads_quantized(key):
                fused = layer.obstacle == FUSED_EXPERTS
                obstacle = FUSED_EXPERTS if fused else "transformers rearranges it while loading"
            elif layer.shape != info.shape:
                raise ToolError(
                    f"{checkpoint.source.name}: {key} has the shape {list(info.shape)}, "
                    f"but config.json implies {list(layer.shape)}"
                )
            else:
                # A shared weight goes by the first of its names that is stored.
                names = (layer.name, *layer.tied)
                if name == next(use for use in names if use in stored):
                    tied = tuple(stored.get(use, use) for use in names if use != name)
                    layers.append(replace(layer, name=key, nbytes=info.nbytes, tied=tied))
                continue
            layers.append(Layer(key, info.shape, info.nbytes, Role.OTHER, obstacle))
        return layers

    def loaded_names(self, keys: list[str]) -> dict[str, set[str]]:
        """For each stored weight, what the classes that are likely to load it will call it."""
        names = {key: {self.target(key) or key} for key in keys}
        config, prefix = self.model.config, f"{self.model.base_model_prefix}."
        causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        # AutoModel loads the model without its head, and a task's class puts another on.
        for found in names.values():
            bare = next(iter(found)).removeprefix(prefix)
            found |= {bare} if self.model.base_model is not self.model else {prefix + bare}
        if self.model.can_generate() and causal and not isinstance(self.model, causal):
            # AutoModelForCausalLM takes just the text model out of a multimodal checkpoint.
            whole = isinstance(config, causal.config_class)
            text = Skeleton(causal, config if whole else config.get_text_config())
            for key, found in names.items():
                found.add(text.target(key) or key)
        return names

    def load(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        """Load some stored tensors, renaming and fusing them as `from_pretrained` would."""
        options = LoadStateDictConfig(
            device_map={"": device},
            dtype=torch.float32,
            weight_mapping=get_model_conversion_mapping(self.model),
        )
        with no_progress_bars():
            loading.convert_and_load_state_dict_in_model(self.model, dict(tensors), options)


def compute_buffers(model: Any, device: torch.device) -> None:
    """Fill in what no checkpoint stores, such as rotary frequencies, before weights are loaded."""
    for name, buffer in model.named_buffers():
        if buffer.is_meta:
            path, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(path), leaf, torch.zeros_like(buffer, device=device))
    model.initialize_weights()


@contextmanager
def no_progress_bars() -> Iterator[None]:
    previous = transformers.logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(previous)
