"""The README's chart of size against loss, drawn from the page's table."""

import re
from itertools import chain

from page import PAGE, Rows

CHART = PAGE.with_name("size-against-loss.svg")
# A series' colour and marker. The colours are Okabe and Ito's, for readers who are colour-blind.
STYLES = {
    "Corefit blockwise": ("#000000", "o"),
    "Corefit palettes": ("#0072B2", "o"),
    "Corefit int8-coarse, zipped": ("#56B4E9", "o"),
    "Corefit int4": ("#009E73", "s"),
    "llama.cpp": ("#E69F00", "^"),
    "coremltools palettes": ("#D55E00", "D"),
    "coreai-opt presets": ("#CC79A7", "v"),
}
_UNJOINED = ("Corefit int4", "coreai-opt presets")  # their points are different methods


def _series(table: dict[str, Rows], series: str) -> tuple[list[tuple[float, float]], list[str]]:
    """Its megabytes and LM KLs from left to right, and their labels."""
    found = {}
    for name, *cells in chain(*table.values()):
        if name.startswith(f"{series}: "):
            size, kl = (float(re.findall(r"[\d.]+", cell)[0]) for cell in cells[:2])
            found[size, kl] = name.removeprefix(f"{series}: ")
    return sorted(found), [found[place] for place in sorted(found)]


def draw(table: dict[str, Rows]) -> None:
    import matplotlib as mpl
    from matplotlib.figure import Figure

    figure = Figure((7.6, 4.4), layout="constrained")
    axes = figure.subplots()
    for series, (colour, marker) in STYLES.items():
        places, labels = _series(table, series)
        if not places:
            continue
        line = "" if series in _UNJOINED else "-"
        axes.plot(
            *zip(*places, strict=True), color=colour, marker=marker, linestyle=line, label=series
        )
        for label, place in zip(labels, places, strict=True):
            side = -1 if series in ("Corefit palettes", "llama.cpp", "coreai-opt presets") else 1
            axes.annotate(
                label,
                place,
                (6 * side, 6 * side),
                textcoords="offset points",
                ha="right" if side < 0 else "left",
                va="center",
                color=colour,
                fontsize=8,
            )
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(mpl.ticker.LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.margins(0.1)
    axes.set_title("SmolLM2-135M-Instruct: smaller is to the left, better is lower", loc="left")
    axes.set(
        xlabel="MB of the whole bundle, its zip, or the GGUF file",
        ylabel="KL to the original, on WikiText-2",
    )
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "corefit"}):
        figure.savefig(CHART, metadata={"Date": None, "Creator": None})
