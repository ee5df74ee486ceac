"""The lineage as a package's or a bundle's manifest has it, since that one gets published."""

from collections.abc import Mapping
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from manifest_common.manifest import Input, Manifest

MODEL_ROLES = ("model", "base", "adapter", "author", "tokenizer")
_COUNTS_AND_HASHES = ("part", "tokenizer", "tokens", "dropped", "changed", "records")


def publishable(item: Input, folder: Path) -> Input:
    """Models stay findable, for the total. Of data there stay hashes, counts and the command.

    `folder` is the new manifest's.
    """
    made = item.manifest
    if made:
        made = replace(made, inputs=tuple(publishable(each, folder) for each in made.inputs))
    if item.role in MODEL_ROLES:
        return replace(item, manifest=made and _of_a_model(made))
    digest = item.sha256
    if digest is None and item.hub_id:  # it still tells rows of one data set from others
        digest = sha256(item.hub_id.encode()).hexdigest()
    return Input(item.role, sha256=digest, manifest=made and _of_data(made, folder))


def _of_a_model(made: Manifest) -> Manifest:
    """Releases that recorded no command described the total's rows by their file's name."""
    if made.command or not (total := made.results.get("total")):
        return made
    total = {key: value for key, value in total.items() if key not in ("data", "skipped")}
    if "skipped" in made.results["total"]:
        total["skipped"] = "that step's own manifest says why"
    return replace(made, results={**made.results, "total": total})


def _of_data(made: Manifest, folder: Path) -> Manifest:
    results = {key: made.results[key] for key in _COUNTS_AND_HASHES if key in made.results}
    return replace(
        made,
        output=replace(made.output, path=folder / "not-named"),
        options=_numbers(made.options),
        results=results | _numbers(made.results),
    )


def _numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if isinstance(value, int | float)}
