"""What the commands show on a terminal."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ckpt_prune.layer_lists import format_layers
from ckpt_run.resources import Needs
from manifest_common.disk.sizes import format_size
from manifest_common.manifest import Manifest
from manifest_common.terminal.console import format_check, format_table, format_value

if TYPE_CHECKING:
    from ckpt_prune.commands.importance import Scores
    from ckpt_prune.commands.measuring import Measurement
    from ckpt_prune.commands.validation import Validation

_BAR_WIDTH = 36
_SIZES = ("parameters", "size")


def measurement(found: "Measurement") -> str:
    names = {"head": "head (tied)"} if found.tied_head else {}
    parts = [
        (names.get(part, part.replace("_", " ")), size)
        for part, size in found.parts.items()
        if size.bytes or part in names
    ]
    parts += [("text model", found.text), ("whole checkpoint", found.total)]
    cuts = {d.layers: (d.layers, d.parameters, format_size(d.bytes)) for d in found.depths}
    layers = [
        (x.index, x.type, x.parameters, format_size(x.bytes), *cuts.get(x.index + 1, [""] * 3))
        for x in found.layers
    ]
    return "\n\n".join(
        [
            format_table(
                [(name, s.parameters, format_size(s.bytes)) for name, s in parts], ("part", *_SIZES)
            ),
            format_table(layers, ("layer", "type", *_SIZES, "--layers", "text parameters", "size")),
        ]
    )


def scores(found: "Scores") -> str:
    # The first and last layers dwarf the rest, and the choice is among the rest.
    values = sorted(layer.influence for layer in found.layers)
    full = min(values[-1], 3 * values[len(values) // 2]) or 1.0
    block = "█" if "█".encode(sys.stdout.encoding or "ascii", "ignore") else "#"

    def bar(influence: float) -> str:
        width = max(1, round(_BAR_WIDTH * min(influence / full, 1)))
        return block * width + ">" * (influence > full)

    rows = [(x.index, x.type, f"{x.influence:.4f}", x.rank, bar(x.influence)) for x in found.layers]
    tables = [format_table(rows, ("layer", "type", "influence", "rank", ""))]
    if spans := [
        (x.length, format_layers(range(x.first, x.first + x.length)), f"{x.influence:.4f}")
        for x in found.spans
    ]:
        tables.append(format_table(spans, ("span", "quietest layers", "influence")))
    return "\n\n".join(tables)


def validation(found: "Validation") -> str:
    rows: list[tuple[str, object]] = [
        ("valid", found.valid),
        ("layers", found.layers),
        ("text parameters", found.parameters),
        *(("problem", problem) for problem in found.problems),
    ]
    for check in found.checks:
        verdict = "passed" if check.passed else "failed"
        rows.append((f"check {check.name}", f"{verdict}: {format_check(check)}"))
    return format_table(rows)


def cut_summary(results: Mapping[str, Any]) -> dict[str, object]:
    """Summarize a plan's JSON, or a manifest's results, which extend it."""
    kept, dropped = results["kept_layers"], results["dropped_layers"]
    before, after = results["text_before"]["parameters"], results["text_after"]["parameters"]
    summary: dict[str, object] = {
        "layers": f"{len(kept)} of {len(kept) + len(dropped)}",
        "dropped": ", ".join(filter(None, [format_layers(dropped), *results["removed"]])) or None,
        "text parameters": f"{before:,} -> {after:,}",
    }
    if fidelity := results.get("fidelity"):
        scoring = results["scoring"]
        summary |= {"chosen by": scoring["method"], "repair": scoring["repair"]}
        # Beside logits, the cosine of the hidden states says little.
        last = ("top1", "top-1") if "kl" in fidelity else ("cosine", "cosine")
        for name, label in (("perplexity", "perplexity"), ("kl", "KL"), last):
            if name in fidelity:
                others = {"unpruned": fidelity.get(f"reference_{name}")}
                if scoring["repair"] == "kept":
                    others["unrepaired"] = scoring["unrepaired"][name]
                notes = ", ".join(f"{k} {format_value(v)}" for k, v in others.items() if v)
                summary[f"held-out {label}"] = format_value(fidelity[name]) + (
                    f" ({notes})" if notes else ""
                )
    return summary


def vocab_summary(manifest: Manifest) -> dict[str, object]:
    from ckpt_run.measuring.held_out import KEY, path_beside

    results = manifest.results
    held, sizes = results[KEY], (results["bytes_before"], results["bytes_after"])
    growth = held["tokens_after"] / held["tokens_before"] - 1
    return {
        "tokens": f"{results['tokens_before']:,} -> {results['tokens_after']:,} "
        f"(the rows need {results['tokens_needed']:,})",
        "scripts": ", ".join(results["scripts"]) or "none: the rows have no letters",
        "weights": " -> ".join(map(format_size, sizes)),
        "held out": f"{held['rows']:,} rows, which take {growth:+.1%} tokens; they are your text, "
        f"in {path_beside(manifest.output.path).name}",
    }


def plan(results: Mapping[str, Any]) -> str:
    rows = [*cut_summary(results).items(), ("model type", results["model_type"])]
    rows.append(("tensors", f"{results['tensors']:,} in {len(results['shards'])} file(s)"))
    for name, value in results["config_changes"].items():
        shown = f"{len(value)} entries" if isinstance(value, list) else value
        rows.append((f"config {name}", "removed" if value is None else shown))
    return format_table([*rows, *Needs(**results["needs"]).table_rows()])
