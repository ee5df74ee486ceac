"""The tensors that a config calls for, in the families whose layout is known."""

import re
from collections.abc import Iterator

from ckpt_prune.anatomy import Anatomy, Part
from ckpt_prune.schedules import LINEAR, Config, spelled_out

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
_EXPERT = re.compile(r"(?:mlp|block_sparse_moe)\.experts\.")


def layer_problems(anatomy: Anatomy) -> Iterator[str]:
    """Check each layer's tensors against the config, and against the layers like it."""
    config = spelled_out(anatomy.text_config, anatomy.depth)
    layers: list[dict[str, tuple[int, ...]]] = [{} for _ in range(anatomy.depth)]
    for placed in anatomy.tensors:
        if placed.layer is not None and placed.shape is not None:
            layers[placed.layer][placed.inner_name(anatomy.prefix)] = placed.shape
    if anatomy.family != "bert" and not any(p.part is Part.FINAL_NORM for p in anatomy.tensors):
        yield "the final norm is missing"
    expected = _expected_shapes(config)
    alike: dict[tuple[bool, bool], list[int]] = {}
    for index, tensors in enumerate(layers):
        linear = any(name.startswith("linear_attn.") for name in tensors)
        experts = any(map(_EXPERT.match, tensors))
        alike.setdefault((linear, experts), []).append(index)
        if linear != (anatomy.types[index] == LINEAR):
            yield f"layer_types calls layer {index} {anatomy.types[index]}, unlike its tensors"
        if experts != _has_experts(config, index):
            yield f"layer {index} has {'' if experts else 'no '}experts, against the config"
        if config.get("per_layer_config"):
            continue
        for name, shape in tensors.items():
            if name in expected and not fits(shape, expected[name]):
                yield mismatch(f"{anatomy.prefix}.{index}.{name}", shape, expected[name])
    if not config.get("per_layer_config"):
        for indexes in alike.values():
            yield from _odd_ones_out(anatomy.prefix, {index: layers[index] for index in indexes})


def fits(shape: tuple[int, ...], expected: Shape) -> bool:
    return len(shape) == len(expected) and all(
        want in (None, size) for size, want in zip(shape, expected, strict=True)
    )


def mismatch(name: str, shape: tuple[int, ...], expected: Shape) -> str:
    wanted = ", ".join("any" if size is None else str(size) for size in expected)
    return f"{name} has shape {list(shape)}, and the config calls for [{wanted}]"


def size_of(config: Config, *names: str) -> int | None:
    return next((config[name] for name in names if type(config.get(name)) is int), None)


def _odd_ones_out(prefix: str, layers: dict[int, dict[str, tuple[int, ...]]]) -> Iterator[str]:
    model = max(layers, key=lambda index: len(layers[index]))
    for index, tensors in layers.items():
        for name, shape in layers[model].items():
            if name not in tensors:
                yield f"{prefix}.{index}.{name} is missing, though layer {model} has one"
            elif tensors[name] != shape:
                yield (
                    f"{prefix}.{index}.{name} has shape {list(tensors[name])}, "
                    f"and layer {model}'s has {list(shape)}"
                )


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
    product = 1
    for size in sizes:
        if size is None:
            return None
        product *= size
    return product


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
