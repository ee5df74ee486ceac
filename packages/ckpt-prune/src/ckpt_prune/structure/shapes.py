"""The tensors that a config calls for, in the families whose layout is known."""

import math
import re
from collections import Counter
from collections.abc import Iterator

from ckpt_prune.structure.anatomy import Anatomy, Part
from ckpt_prune.structure.config_fields import FIXED_LAYER, FULLY_READ
from ckpt_prune.structure.schedules import LINEAR, spelled_out
from ckpt_run.model.facts import Config, size_of

Shape = tuple[int | None, ...]  # None where the config leaves a size to the family's default

KNOWN_FAMILIES = frozenset(
    {
        "bert",
        "deepseek_v2",
        "deepseek_v3",
        "gemma",
        "gemma2",
        "gemma3_text",
        "gpt2",
        "gpt_neox",
        "llama",
        "mistral",
        "mixtral",
        "phi3",
        "qwen2",
        "qwen2_moe",
        "qwen3",
        "qwen3_5_moe_text",
        "qwen3_5_text",
        "qwen3_moe",
        "smollm3",
    }
)
# The modules of the families that are not laid out like Llama.
_OWN_LAYOUTS = {
    "bert": "attention.self.query attention.self.key attention.self.value attention.output.dense "
    "intermediate.dense output.dense",
    "gpt2": "ln_1 attn.c_attn attn.c_proj ln_2 mlp.c_fc mlp.c_proj",
    "gpt_neox": "input_layernorm attention.query_key_value attention.dense "
    "post_attention_layernorm mlp.dense_h_to_4h mlp.dense_4h_to_h",
}
_BESIDE_LAYERS = {
    "bert": ("position_embeddings", "token_type_embeddings", "embeddings.LayerNorm"),
    "gpt2": ("wpe",),
}
_READS_ATTENTION_BIAS = re.compile("llama|gemma|qwen3|smollm3")
_PROJECTION = re.compile(r"(?:self_attn\.[qo]|mlp\.(?:up|down))_proj\.weight")
_EXPERT = re.compile(r"(?:mlp|block_sparse_moe)\.experts\.")


def layer_problems(anatomy: Anatomy) -> Iterator[str]:
    """Check each layer's tensors against the config, and against the layers like it."""
    config = spelled_out(anatomy.text_config, anatomy.depth)
    layers = _layer_shapes(anatomy)
    norms = [placed for placed in anatomy.tensors if placed.part is Part.FINAL_NORM]
    if anatomy.family != "bert" and not norms:
        yield "the final norm is missing"
    for name in _BESIDE_LAYERS.get(anatomy.family, ()) if anatomy.is_stock else ():
        if not any(name in placed.name for placed in anatomy.tensors):
            yield f"{name} is missing"
    width = (size_of(config, "hidden_size", "n_embd"),)
    for norm in norms:
        if norm.shape is not None and not fits(norm.shape, width):
            yield mismatch(norm.name, norm.shape, width)
    expected = _expected_shapes(config)
    alike: dict[tuple[bool, bool], list[int]] = {}
    for index, tensors in enumerate(layers):
        linear = any(name.startswith("linear_attn.") for name in tensors)
        experts = any(map(_EXPERT.match, tensors))
        alike.setdefault((linear, experts), []).append(index)
        if linear != (anatomy.types[index] == LINEAR):
            yield f"layer_types calls layer {index} {anatomy.types[index]}, unlike its tensors"
        if experts != _has_experts(config, index):
            found = "experts" if experts else "no experts"
            yield f"layer {index} has {found}, against the config"
        if config.get("per_layer_config"):
            continue
        for name, shape in tensors.items():
            if name in expected and not fits(shape, expected[name]):
                yield mismatch(f"{anatomy.prefix}.{index}.{name}", shape, expected[name])
    if not config.get("per_layer_config"):
        for (linear, experts), indexes in alike.items():
            yield from _odd_ones_out(anatomy.prefix, {index: layers[index] for index in indexes})
            for name in _required(config, linear, experts):
                if not any(name in layers[index] for index in indexes):
                    yield f"{anatomy.prefix}.{indexes[0]}.{name} is missing, as in all layers"


def holes(anatomy: Anatomy) -> Iterator[str]:
    """In any family: a layer that is like all the others of its type, but for some tensors."""
    config = spelled_out(anatomy.text_config, anatomy.depth)
    if config.get("num_kv_shared_layers") or config.get("per_layer_config"):
        return
    lists = [v for v in config.values() if isinstance(v, list) and len(v) >= anatomy.depth]
    alike: dict[str, dict[int, frozenset[str]]] = {}
    for index, tensors in enumerate(_layer_shapes(anatomy)):
        if index != FIXED_LAYER.get(anatomy.family):
            # In a family that is not known, one layer may well go without a norm or a gate.
            sure = tensors if anatomy.family in FULLY_READ else filter(_PROJECTION.match, tensors)
            kind = repr([anatomy.types[index], *(values[index] for values in lists)])
            alike.setdefault(kind, {})[index] = frozenset(sure)
    for layers in alike.values():
        usual = max(layers.values(), key=len)
        count = sum(names == usual for names in layers.values())
        for index, names in layers.items():
            if names < usual and count == len(layers) - 1:
                name = min(usual - names)
                yield f"{anatomy.prefix}.{index}.{name} is missing, though other layers have one"


def _layer_shapes(anatomy: Anatomy) -> list[dict[str, tuple[int, ...]]]:
    layers: list[dict[str, tuple[int, ...]]] = [{} for _ in range(anatomy.depth)]
    for placed in anatomy.tensors:
        if placed.layer is not None and placed.shape is not None:
            layers[placed.layer][placed.inner_name(anatomy.prefix)] = placed.shape
    return layers


def fits(shape: tuple[int, ...], expected: Shape) -> bool:
    return len(shape) == len(expected) and all(
        want in (None, size) for size, want in zip(shape, expected, strict=True)
    )


def mismatch(name: str, shape: tuple[int, ...], expected: Shape) -> str:
    wanted = ", ".join("any" if size is None else str(size) for size in expected)
    return f"{name} has shape {list(shape)}, and the config calls for [{wanted}]"


def _odd_ones_out(prefix: str, layers: dict[int, dict[str, tuple[int, ...]]]) -> Iterator[str]:
    """Blame the layers that differ from most of those like them."""
    for name in dict.fromkeys(name for tensors in layers.values() for name in tensors):
        found = {index: tensors.get(name) for index, tensors in layers.items()}
        votes = Counter(found.values())
        usual = max(votes, key=lambda shape: (votes[shape], shape is not None))
        for index, shape in found.items():
            if shape == usual:
                continue
            if shape is None:
                yield f"{prefix}.{index}.{name} is missing, though other layers have one"
            elif usual is None:
                yield f"{prefix}.{index}.{name} is extra: most layers have none"
            else:
                yield f"{prefix}.{index}.{name} has shape {list(shape)}, not {list(usual)} as usual"


def _required(config: Config, linear: bool, experts: bool) -> list[str]:
    """The tensors without which a layer of this kind would be filled in at random."""
    family = config["model_type"]
    if family in _OWN_LAYOUTS:
        return [f"{name}.weight" for name in _OWN_LAYOUTS[family].split()]
    attention = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"]
    mlp = ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    if family == "phi3":
        attention, mlp = ["self_attn.qkv_proj", attention[-1]], ["mlp.gate_up_proj", mlp[-1]]
    elif family.startswith("deepseek"):
        attention = ["self_attn.kv_a_proj_with_mqa", "self_attn.kv_b_proj", attention[-1]]
    elif linear:
        attention = ["linear_attn.in_proj_qkv", "linear_attn.conv1d", "linear_attn.out_proj"]
    if experts:
        mlp = []
    biased = attention[:3] if family == "qwen2" else []
    if config.get("attention_bias") and not linear and _READS_ATTENTION_BIAS.match(family):
        biased = attention
    if config.get("mlp_bias") and family in ("llama", "smollm3"):
        biased = [*biased, *mlp]
    modules = ["input_layernorm", "post_attention_layernorm", *attention, *mlp]
    if family.startswith(("qwen3", "gemma3")) and not linear:
        modules += ["self_attn.q_norm", "self_attn.k_norm"]
    if family.startswith(("gemma2", "gemma3")):
        modules += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
    return [*(f"{name}.weight" for name in modules), *(f"{name}.bias" for name in biased)]


def _has_experts(config: Config, index: int) -> bool:
    family = config["model_type"]
    if family.startswith("deepseek"):
        every = size_of(config, "moe_layer_freq") or 1
        return index >= (config.get("first_k_dense_replace") or 0) and index % every == 0
    if family in ("qwen2_moe", "qwen3_moe"):
        dense = index in (config.get("mlp_only_layers") or ()) or config.get("num_experts") == 0
        return not dense and (index + 1) % (config.get("decoder_sparse_step") or 1) == 0
    return family in ("mixtral", "qwen3_5_moe_text")


def _times(*sizes: int | None) -> int | None:
    return None if None in sizes else math.prod(size or 0 for size in sizes)


def _expected_shapes(config: Config) -> dict[str, Shape]:
    family = config["model_type"]
    hidden = size_of(config, "hidden_size", "n_embd")
    mlp = size_of(config, "intermediate_size", "n_inner")
    heads, head = size_of(config, "num_attention_heads"), size_of(config, "head_dim")
    if head is None and hidden and heads and not family.startswith(("gemma", "qwen3")):
        head = hidden // heads
    latent = family.startswith("deepseek")  # its projections follow other fields
    query = None if latent else _times(heads, head)
    key = _times(size_of(config, "num_key_value_heads"), head)
    gates = 2 if family.startswith("qwen3_5") else 1
    values = _times(
        size_of(config, "linear_num_value_heads"), size_of(config, "linear_value_head_dim")
    )
    experts = size_of(config, "num_local_experts", "num_experts", "n_routed_experts")
    shapes: dict[str, Shape] = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (_times(query, gates), hidden),
        "self_attn.k_proj": (key, hidden),
        "self_attn.v_proj": (key, hidden),
        "self_attn.qkv_proj": (query + 2 * key if query and key else None, hidden),
        "self_attn.o_proj": (hidden, query),
        "linear_attn.in_proj_z": (values, hidden),
        "linear_attn.out_proj": (hidden, values),
        "mlp.gate_proj": (mlp, hidden),
        "mlp.up_proj": (mlp, hidden),
        "mlp.gate_up_proj": (_times(mlp, 2), hidden),
        "mlp.down_proj": (hidden, mlp),
        "mlp.gate": (experts, hidden),
        "block_sparse_moe.gate": (experts, hidden),
        # GPT-2 stores [in, out].
        "attn.c_attn": (hidden, _times(hidden, 3)),
        "mlp.c_fc": (hidden, mlp),
        "mlp.c_proj": (mlp, hidden),
        # GPT-NeoX
        "attention.query_key_value": (_times(hidden, 3), hidden),
        "mlp.dense_h_to_4h": (mlp, hidden),
        "mlp.dense_4h_to_h": (hidden, mlp),
        # BERT
        "attention.self.query": (hidden, hidden),
        "intermediate.dense": (mlp, hidden),
        "output.dense": (hidden, mlp),
    }
    return {f"{name}.weight": shape for name, shape in shapes.items()}
