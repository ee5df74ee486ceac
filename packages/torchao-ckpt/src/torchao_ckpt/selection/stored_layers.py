"""A checkpoint's layers as the transformers classes that load it see them."""

from dataclasses import replace

import transformers

from ckpt_run.format.records import stored_name
from ckpt_run.running.skeleton import Skeleton
from manifest_common import Checkpoint
from torchao_ckpt.selection.layers import FUSED_EXPERTS, Layer, Role, layers_of_module


def _loads_quantized(skeleton: Skeleton, key: str) -> bool:
    """Whether the parts of this weight would reach the same module as the weight itself."""
    whole, part = skeleton.renamed(key), skeleton.renamed(stored_name(key, "qdata"))
    return not skeleton.rearranges(key) and part == stored_name(whole, "qdata")


def stored_layers(skeleton: Skeleton, checkpoint: Checkpoint) -> list[Layer]:
    """The checkpoint's layers, under their stored names, with the roles that they play here."""
    known = {
        name: layer
        for layer in layers_of_module(skeleton.model)
        for name in (layer.name, *layer.tied)
    }
    stored = {skeleton.target(key): key for key in checkpoint.tensors}
    layers = []
    for key, info in checkpoint.tensors.items():
        if len(info.shape) < 2:
            continue
        name = skeleton.target(key)
        layer = known.get(name or "")
        if layer is None:
            obstacle = "a buffer" if name else f"{type(skeleton.model).__name__} does not use it"
        elif not _loads_quantized(skeleton, key):
            fused = layer.obstacle == FUSED_EXPERTS
            obstacle = FUSED_EXPERTS if fused else "transformers rearranges it while loading"
        else:
            # A shared weight goes by the first of its names that is stored.
            names = (layer.name, *layer.tied)
            if name == next(use for use in names if use in stored):
                tied = tuple(stored.get(use, use) for use in names if use != name)
                layers.append(replace(layer, name=key, nbytes=info.nbytes, tied=tied))
            continue
        layers.append(Layer(key, info.shape, info.nbytes, Role.OTHER, obstacle))
    return layers


def loaded_names(skeleton: Skeleton, keys: list[str]) -> dict[str, set[str]]:
    """For each stored weight, what the classes that are likely to load it will call it."""
    names = {key: {skeleton.target(key) or key} for key in keys}
    config, prefix = skeleton.model.config, f"{skeleton.model.base_model_prefix}."
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    # AutoModel loads the model without its head, and a task's class puts another on.
    for found in names.values():
        bare = next(iter(found)).removeprefix(prefix)
        found |= {bare} if skeleton.model.base_model is not skeleton.model else {prefix + bare}
    if skeleton.model.can_generate() and causal and not isinstance(skeleton.model, causal):
        # AutoModelForCausalLM takes just the text model out of a multimodal checkpoint.
        whole = isinstance(config, causal.config_class)
        text = Skeleton(causal, config if whole else config.get_text_config())
        for key, found in names.items():
            found.add(text.target(key) or key)
    return names
