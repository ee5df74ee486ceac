"""Results as text for a terminal."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ckpt_run.device_memory import DeviceMemory
from ckpt_run.format.schemes import find_type
from ckpt_run.resources import Needs
from manifest_common.disk.sizes import format_size
from manifest_common.terminal.console import format_table

if TYPE_CHECKING:
    from torchao_ckpt.commands.inspection import Inspection

_LAYER = re.compile(r".*\.\d+\.")


def quantized(results: Mapping[str, Any]) -> dict[str, object]:
    info = results["quantization"]
    kind = find_type(info["quantization_type"]).name
    if "group_size" in info:
        kind += f", groups of {info['group_size']}, {info['packing_format']}, {info['algorithm']}"
    if "max_download" in info:
        kind += f" for a zip of {format_size(info['max_download'])}"
    elif "bits" in results:
        kind += f" for the {info['target']}, {results['bits']} bits a weight"
    layers = _shrink(results["quantized_source_bytes"], results["quantized_bytes"])
    memory = results.get("device_memory")
    return {
        "type": kind,
        "quantized": f"{info['quantized_modules']} layers, {layers}",
        "all weights": _shrink(results["source_bytes"], results["bytes"]),
        **results.get("fidelity", {}),
        **_widths(results.get("widths", {})),
        **dict(DeviceMemory(**memory).table_rows() if memory else ()),
    }


def _widths(widths: Mapping[str, list[list[int]]]) -> dict[str, str]:
    """A line for each kind of matrix, with a digit for each layer: its mean width."""
    lines: dict[str, str] = defaultdict(str)
    for name, tiers in widths.items():
        kind = _LAYER.sub("", name.removesuffix(".weight"))
        by_width: Counter[int] = Counter()
        for rows, bits in tiers:
            by_width[bits] += rows
        if len(by_width) > 1 and not _LAYER.match(name):
            shown = ", ".join(f"{bits} for {rows:,} rows" for bits, rows in by_width.items())
        else:
            shown = str(round(sum(rows * bits for rows, bits in tiers) / by_width.total()))
        lines[f"bits of {kind}"] += shown
    return lines


def _shrink(before: int, after: int) -> str:
    return f"{format_size(before)} -> {format_size(after)} ({after / before:.0%})"


def plan(summary: Mapping[str, Any]) -> str:
    rows: list[tuple[object, ...]] = [*quantized(summary).items(), ("files", summary["shards"])]
    if smallest := summary.get("smallest_bytes"):
        flag = "--max-download" if "max_download" in summary["quantization"] else "--max-bytes"
        rows.append((f"smallest {flag}", f"{smallest:,}"))
    tables = [format_table([*rows, *Needs(**summary["needs"]).table_rows()])]
    if skipped := summary["skipped"]:
        rows = [(skip["name"], format_size(skip["bytes"]), skip["reason"]) for skip in skipped]
        tables.append(format_table(rows, ("skipped", "size", "reason")))
    return "\n\n".join(tables)


def inspection(found: "Inspection", every_tensor: bool) -> str:
    info = found.quantization.to_dict() if found.quantization else {"quantization": "none"}
    totals = {
        "files": found.files,
        "parameters": found.parameters,
        "size": format_size(found.bytes),
    }
    sizes = [(storage, format_size(size)) for storage, size in found.bytes_by_storage.items()]
    tables = [format_table((info | totals).items()), format_table(sizes, ("stored as", "size"))]
    if every_tensor:
        rows = [(t.name, t.storage, list(t.shape), format_size(t.bytes)) for t in found.tensors]
        tables.append(format_table(rows, ("tensor", "stored as", "shape", "size")))
    return "\n\n".join(tables)
