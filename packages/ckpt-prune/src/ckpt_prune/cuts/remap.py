"""Rewrite a text config for a subset of its layers, or refuse by naming the field in the way.

A list for each layer keeps its entries, and one that the config left implicit is written out. Lists
of layer numbers are renumbered, and thresholds recounted. A period stays if one still fits, or else
a list replaces it where the family has one.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ckpt_prune.structure import config_fields as fields
from ckpt_prune.structure.schedules import FULL, attends, is_hybrid, layer_types, spelled_out
from ckpt_run.model.facts import DEPTH_FIELDS, Config
from manifest_common.errors import ToolError

Changes = dict[str, Any]
_REMOVE = object()


class UnsupportedCutError(ToolError):
    """No config describes the model that this cut would leave."""


@dataclass(frozen=True)
class _Cut:
    config: Config
    depth: int
    keep: Sequence[int]

    @property
    def family(self) -> str:
        return str(self.config.get("model_type"))

    @property
    def is_prefix(self) -> bool:
        return self.keep[-1] == len(self.keep) - 1

    def kept_below(self, limit: int) -> int:
        return sum(old < limit for old in self.keep)

    def find_period(self, period: int, offset: int, same_phase: bool) -> tuple[int, int] | None:
        """Find a period and offset that mark the same layers under their new numbers."""
        marked = [old % period == offset for old in self.keep]
        for size in (period, *range(1, len(self.keep) + 2)):
            if same_phase:  # the first layer of each repeat stays the first, and the last the last
                phases = [size - 1 if offset else 0]
            else:
                phases = [offset, *range(min(size, len(self.keep) + 1))]
            for phase in phases:
                if phase < size and all((i % size == phase) == m for i, m in enumerate(marked)):
                    return size, phase
        return None


def remap_config(config: Config, depth: int, keep: Sequence[int]) -> dict[str, Any]:
    """Return `config` for a model that holds only the layers in `keep`, numbered from zero."""
    cut = _Cut(spelled_out(config, depth), depth, keep)
    changes: Changes = {}
    if len(keep) < depth:
        _refuse_by_family(cut)
        for rule in _RULES:
            changes |= rule(cut)
        _refuse_unknown_fields(cut, {k: v for k, v in cut.config.items() if k not in changes})
    return {key: value for key, value in {**cut.config, **changes}.items() if value is not _REMOVE}


def _refuse_by_family(cut: _Cut) -> None:
    if reason := fields.DEPTH_DEPENDENT.get(cut.family):
        raise UnsupportedCutError(f"{cut.family} cannot lose layers: {reason}")
    reason = fields.INDEX_DEPENDENT.get(cut.family)
    if cut.config.get("scale_attn_by_inverse_layer_idx"):
        reason = "scale_attn_by_inverse_layer_idx divides attention by the layer's number"
    if reason and not cut.is_prefix:
        raise UnsupportedCutError(
            f"{cut.family} layers cannot be renumbered: {reason}; keep a prefix with --layers"
        )
    for name, families in fields.NEEDS_LIST.items():
        if cut.family in families.split() and not cut.config.get(name):
            raise UnsupportedCutError(
                f"{cut.family} derives {name} from layer numbers, and config.json leaves it out; "
                "load and save the config with transformers to write it"
            )
    fixed = fields.FIXED_LAYER.get(cut.family)
    if fixed is not None and fixed % cut.depth not in cut.keep:
        raise UnsupportedCutError(
            f"{cut.family} builds layer {fixed % cut.depth} unlike the others; keep that layer"
        )
    types = layer_types(cut.config, cut.depth)
    if is_hybrid(types) and not any(attends(types[old]) for old in cut.keep):
        raise UnsupportedCutError(
            "layer_types would hold no full-attention layer, and such a model cannot generate; "
            "keep at least one"
        )
    if cut.family.startswith("gemma4") and types[cut.keep[-1]] != FULL:
        raise UnsupportedCutError(f"{cut.family} needs layer_types to end with {FULL}")


def _depth(cut: _Cut) -> Changes:
    return {name: len(cut.keep) for name in DEPTH_FIELDS if cut.config.get(name) == cut.depth}


def _per_layer(cut: _Cut) -> Changes:
    changes: Changes = {}
    for name in fields.PER_LAYER:
        values = cut.config.get(name)
        if values and isinstance(values, list | str):
            kept = [values[old] for old in cut.keep]
            changes[name] = "".join(kept) if isinstance(values, str) else kept
    if overrides := cut.config.get("per_layer_config"):
        by_layer = {int(layer): value for layer, value in overrides.items()}
        changes["per_layer_config"] = {
            str(new): by_layer[old] for new, old in enumerate(cut.keep) if old in by_layer
        }
    if groups := cut.config.get("attention_types"):  # GPT-Neo: [[pattern, repeats], ...]
        kinds = [kind for pattern, repeats in groups for kind in pattern * repeats]
        changes["attention_types"] = [[[kinds[old] for old in cut.keep], 1]]
    return changes


def _index_lists(cut: _Cut) -> Changes:
    return {
        name: [new for new, old in enumerate(cut.keep) if old in cut.config[name]]
        for name in fields.INDEX_LISTS
        if isinstance(cut.config.get(name), list)
    }


def _thresholds(cut: _Cut) -> Changes:
    changes: Changes = {
        name: cut.kept_below(cut.config[name])
        for name in fields.THRESHOLDS
        if isinstance(cut.config.get(name), int)
    }
    last = cut.config.get("moe_layer_end_index")
    if last is not None:
        count = len(cut.keep) if last == -1 else cut.kept_below(last + 1)
        if count == 0:  # An end of -1 would mean "to the last layer".
            raise UnsupportedCutError("moe_layer_end_index cannot describe a stack with no experts")
        changes["moe_layer_end_index"] = count - 1
    return changes


def _shared_kv(cut: _Cut) -> Changes:
    shared = cut.config.get("num_kv_shared_layers")
    if not shared:
        return {}
    # The trailing layers read the keys and values of the last unshared layer of their type.
    first_reader = cut.depth - shared
    types = layer_types(cut.config, cut.depth)
    sources = {types[i]: i for i in range(first_reader)}
    readers = [old for old in cut.keep if old >= first_reader]
    for reader in readers:
        source = sources.get(types[reader])
        if source is not None and source not in cut.keep:
            raise UnsupportedCutError(
                f"num_kv_shared_layers: layer {reader} reads the keys and values of layer "
                f"{source}; keep that layer"
            )
    return {"num_kv_shared_layers": len(readers)}


def _periods(cut: _Cut) -> Changes:
    changes: Changes = {}
    for name, overriding_list in fields.PERIODS.items():
        period = cut.config.get(name)
        if not period or isinstance(period, list):
            continue
        found = None
        if isinstance(period, int):
            from_zero = {("*", name), (cut.family, name)} & fields.COUNTED_FROM_ZERO
            found = cut.find_period(period, 0 if from_zero else period - 1, same_phase=True)
        if found:
            changes[name] = found[0]
        elif overriding_list and cut.config.get(overriding_list) is not None:
            # Left in place, it would mislead the readers that prefer it to the list.
            changes[name] = _REMOVE
        elif cut.is_prefix:
            changes[name] = period
        else:
            raise _irregular(name, period)
    for name, offset_name in fields.PERIODS_WITH_OFFSET:
        if period := cut.config.get(name):
            found = cut.find_period(period, cut.config.get(offset_name) or 0, same_phase=False)
            if found is None:
                raise _irregular(name, period)
            changes[name], changes[offset_name] = found
    return changes


def _irregular(name: str, period: object) -> UnsupportedCutError:
    return UnsupportedCutError(
        f"{name} ({period}) cannot describe the layers that would be left; "
        "drop whole repeats of it, or keep a prefix with --layers"
    )


def _sparse_step(cut: _Cut) -> Changes:
    step = cut.config.get("decoder_sparse_step")
    if not step:
        return {}
    if found := cut.find_period(step, step - 1, same_phase=True):
        return {"decoder_sparse_step": found[0]}
    # Any mix can be written as "experts everywhere, except in these layers".
    dense = cut.config.get("mlp_only_layers") or []
    return {
        "decoder_sparse_step": 1,
        "mlp_only_layers": [
            new for new, old in enumerate(cut.keep) if old in dense or (old + 1) % step
        ],
    }


def _residual_scale(cut: _Cut) -> Changes:
    # MiniCPM multiplies each branch by scale_depth / sqrt(depth), which must not change.
    if scale := cut.config.get("scale_depth"):
        return {"scale_depth": scale * math.sqrt(len(cut.keep) / cut.depth)}
    return {}


def _refuse_unknown_fields(cut: _Cut, unhandled: Config) -> None:
    may_be_read = cut.family not in fields.FULLY_READ or bool(cut.config.get("auto_map"))
    for name, value in unhandled.items():
        if not value or fields.HARMLESS.search(name):
            continue
        if isinstance(value, dict):
            _refuse_unknown_fields(cut, value)
        suspect = fields.SUSPECT.search(name)
        if isinstance(value, list):
            unsafe = bool(suspect) or (may_be_read and len(value) == cut.depth)
        else:  # A prefix keeps every layer's number, so a period or threshold still holds.
            unsafe = may_be_read and bool(suspect) and type(value) is int and not cut.is_prefix
        if unsafe:
            raise UnsupportedCutError(
                f"{name} in config.json looks tied to layer numbers, and ckpt-prune has no rule "
                "to rewrite it; remove the field if the model does not read it"
            )


_RULES: tuple[Callable[[_Cut], Changes], ...] = (
    _depth,
    _per_layer,
    _index_lists,
    _thresholds,
    _shared_kv,
    _periods,
    _sparse_step,
    _residual_scale,
)
