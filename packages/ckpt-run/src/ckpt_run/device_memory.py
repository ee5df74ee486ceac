"""The memory that an exported language model takes on a device: computed from shapes, not measured.

Core ML's own working memory is not counted. Every value but the weights is float16.
"""

from dataclasses import asdict, dataclass
from typing import Any, Self

from ckpt_run.model import facts
from manifest_common.disk.sizes import format_size

DELTA_CHUNK = 64  # the most tokens in a call to a model with the delta rule
ENGINE_BATCH = 64  # the tokens in one of ANEMLL's prefill calls
STATE_ALIGNMENT = 32  # other widths of a state are reported to fail on the Neural Engine

_HALF = 2  # bytes


@dataclass(frozen=True)
class Widths:
    """The sizes that decide a call's buffers, each the largest of any layer."""

    vocab: int
    hidden: int
    mlp: int
    heads: int
    head_dim: int
    capped_logits: bool

    @classmethod
    def of(cls, config: facts.Config) -> Self:
        """From a config that transformers has filled in."""
        text = facts.text_config(config)
        hidden = facts.size_of(text, "hidden_size", "n_embd") or 0
        mlp = facts.size_of(text, "shared_intermediate_size", "intermediate_size", "n_inner")
        return cls(
            vocab=facts.vocabulary(config) or 0,
            hidden=hidden,
            mlp=(mlp or 4 * hidden) * (2 if text.get("use_double_wide_mlp") else 1),
            heads=_heads(text),
            head_dim=_cache_shape(text)[1],
            capped_logits=bool(text.get("final_logit_softcapping")),
        )


@dataclass(frozen=True)
class Call:
    """The largest that a package takes: `tokens` at the end of `context`, and `logits` rows out."""

    context: int
    tokens: int
    logits: int

    @classmethod
    def of(cls, config: facts.Config, context: int, *, engine: bool = False) -> Self:
        """Of the stateful interface, or with `engine` of anemll."""
        if engine:
            return cls(context, min(ENGINE_BATCH, context), 1)
        chunked = "linear_attention" in _kinds(facts.text_config(config))
        tokens = min(DELTA_CHUNK, context) if chunked else context
        return cls(context, tokens, tokens)


@dataclass(frozen=True)
class DeviceMemory:
    """`cpu_weight_bytes` takes the place of `weight_bytes` on the CPU, which expands weights."""

    context: int
    call_tokens: int
    weight_bytes: int
    cpu_weight_bytes: int
    cache_bytes: int
    buffer_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.cache_bytes + self.buffer_bytes

    def to_dict(self) -> dict[str, Any]:
        """Its keys in a manifest's results, or in a dry run."""
        return {"device_memory_bytes": self.total_bytes, "device_memory": asdict(self)}

    def table_rows(self) -> list[tuple[str, str]]:
        total, cache = format_size(self.total_bytes), format_size(self.cache_bytes)
        buffers = format_size(self.buffer_bytes)
        rows = [
            ("memory on the device", f"{total}, computed and not measured"),
            ("  weights", format_size(self.weight_bytes)),
            ("  cache", f"{cache} for {self.context:,} tokens"),
            ("  buffers", f"{buffers} for the largest call, of {self.call_tokens:,} tokens"),
        ]
        if (more := self.cpu_weight_bytes - self.weight_bytes) > 0:
            rows.append(("  on the CPU", f"{format_size(more)} more, since weights expand"))
        return rows


def device_memory(
    widths: Widths,
    call: Call,
    *,
    package_bytes: int,
    parameters: int,
    cache_bytes: int,
    tiered_head: bool = False,
    chunk_bytes: int = 0,
) -> DeviceMemory:
    """`chunk_bytes` is the part of the packages that holds anemll's layers.

    Its clients load each chunk as two functions, and each is reported to hold its own weights.
    """
    weights = package_bytes + chunk_bytes
    return DeviceMemory(
        context=call.context,
        call_tokens=call.tokens,
        weight_bytes=weights,
        cpu_weight_bytes=max(weights, _HALF * parameters * weights // package_bytes),
        cache_bytes=cache_bytes,
        buffer_bytes=_HALF * _live_values(widths, call, tiered_head),
    )


def _live_values(widths: Widths, call: Call, tiered_head: bool) -> int:
    """The most that a call holds at once, if each tensor is freed after its last use."""
    mask = call.tokens * call.context
    # Scores before and after the softmax, beside keys and values that are repeated for each head.
    attention = 2 * widths.heads * call.context * (call.tokens + widths.head_dim)
    mlp = 3 * call.tokens * widths.mlp
    head = call.logits * widths.vocab
    if tiered_head or widths.capped_logits:  # joining tiers, or capping, makes a second copy
        head *= 2
    return mask + 2 * call.tokens * widths.hidden + max(attention, mlp, head)


def cache_bytes(config: facts.Config, context: int) -> int:
    """Of every state, from a config that transformers has filled in."""
    text = facts.text_config(config)
    kinds = _kinds(text)
    deltas, convolutions = kinds.count("linear_attention"), kinds.count("conv")
    rows = len(kinds) - deltas - convolutions - (text.get("num_kv_shared_layers") or 0)
    kv_heads, head_dim = _cache_shape(text)
    values = 2 * rows * kv_heads * context * aligned(head_dim)
    if convolutions:
        values += convolutions * (text["conv_L_cache"] - 1) * aligned(text["hidden_size"])
    if deltas and "linear_conv_kernel_dim" in text:
        heads, key, value = (
            text[f"linear_{size}"] for size in ("num_value_heads", "key_head_dim", "value_head_dim")
        )
        channels = 2 * text["linear_num_key_heads"] * key + heads * value
        values += deltas * (text["linear_conv_kernel_dim"] - 1) * aligned(channels)
        values += deltas * heads * key * aligned(value)
    return _HALF * values


def aligned(width: int) -> int:
    """The last axis of a state that holds `width` values."""
    return -(-width // STATE_ALIGNMENT) * STATE_ALIGNMENT


def _kinds(text: facts.Config) -> list[Any]:
    return list(text.get("layer_types") or ["full_attention"] * (facts.depth(text) or 0))


def _heads(text: facts.Config) -> int:
    return facts.size_of(text, "num_attention_heads", "n_head") or 1


def _cache_shape(text: facts.Config) -> tuple[int, int]:
    """The most KV heads of any layer, and the widest head."""
    hidden = facts.size_of(text, "hidden_size", "n_embd") or 0
    layers = [text, *({**text, **own} for own in (text.get("per_layer_config") or {}).values())]
    return (
        max(facts.size_of(layer, "num_key_value_heads") or _heads(text) for layer in layers),
        max(facts.size_of(layer, "head_dim") or hidden // _heads(text) for layer in layers),
    )
