"""What a model's lineage says: its original, its calibration rows, and the step that lost most."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckpt_run.format.records import quantized_weights
from ckpt_run.model.fingerprint import tokenizer_fingerprint
from ckpt_run.model.recorded import is_as_recorded
from ckpt_run.tokenizer.loading import ModelTokenizer
from manifest_common import Checkpoint, ToolError, open_checkpoint, read_manifest, read_rows
from manifest_common.artifacts.rows import OWN_ROWS, Rows
from manifest_common.disk.files import StrPath, absolute
from manifest_common.manifest import Input

_RUN = 16  # two rows that share this many tokens in a row come from the same text


class Gone(ToolError):
    """Something that a lineage names, and the total needs, is missing or has changed."""


def open_original(source: Input, opened: Checkpoint | None) -> Checkpoint:
    """The first checkpoint of a lineage. The `ToolError` says why there is none to be had."""
    origin = source.origin()
    name = origin.hub_id or origin.path
    if origin.unsure:
        raise Gone(
            f"{name} has changed, and its manifest cannot tell whether the weights have; "
            "if they were fine-tuned, delete that manifest"
        )
    if origin is source and opened is not None:
        original = opened
    elif origin.path and is_core_ml(origin.path):
        raise ToolError(f"{name} has no manifest that names its original")
    else:
        try:
            original = _intact(origin, "the original")
        except ToolError as error:
            raise Gone(f"{error}; point at it with --original MODEL") from error
    if quantized_weights(original):
        raise ToolError(f"{name} is quantized, and has no manifest that names its original")
    return original


def with_original_at(source: Input, spec: StrPath) -> Input:
    """The lineage with its original where that is now, so that later steps find it too."""
    origin, found = source.origin(), open_checkpoint(spec)
    if not is_as_recorded(found, origin.sha256):
        raise ToolError(
            f"--original {found.source.name} is not the model that the lineage began with, "
            f"{origin.hub_id or origin.path}: their files differ"
        )
    place = found.source
    if place.hub_id:
        moved = replace(origin, path=None, hub_id=place.hub_id, revision=place.revision)
    else:  # a copy of a Hub model is still that model
        moved = replace(origin, path=absolute(place.file or place.folder))
    return source if origin is source else _replaced(source, origin, moved)


def _replaced(item: Input, old: Input, new: Input) -> Input:
    if item is old:
        return new
    if item.manifest is None:
        return item
    inputs = tuple(_replaced(each, old, new) for each in item.manifest.inputs)
    return replace(item, manifest=replace(item.manifest, inputs=inputs))


def location(original: Input) -> dict[str, Any]:
    """A total's `against`."""
    if original.hub_id:
        return {"hub_id": original.hub_id, "revision": original.revision, "sha256": original.sha256}
    return {"path": original.path, "sha256": original.sha256}


def require_same_tokens(original: Checkpoint, source: Checkpoint) -> None:
    """An edited tokenizer may add tokens, but the ids of the original's must mean the same."""
    found = {tokenizer_fingerprint(side.source.folder) for side in (original, source)}
    if original is not source and len(found - {None}) > 1:
        theirs, ours = (ModelTokenizer(c.source).backend.get_vocab() for c in (original, source))
        if any(ours.get(token, index) != index for token, index in theirs.items()):
            raise ToolError(f"{source.source.name} numbers its tokens otherwise than the original")


def is_core_ml(path: Path) -> bool:
    """A package or a bundle. A checkpoint's folder may hold a package too."""
    bundle = any(path.glob("*.mlpackage")) and not any(path.glob("*.safetensors"))
    return bundle or path.suffix == ".mlpackage"


def nearest_checkpoint(made: Input) -> Checkpoint:
    """The last checkpoint on the way to a package that is still as it was then."""
    reason = "it has no manifest that names a checkpoint"
    while made.manifest and (
        item := next((i for i in made.manifest.inputs if i.role == "model"), None)
    ):
        made = item
        if not (item.manifest and item.manifest.kind != "checkpoint"):
            try:
                return _intact(item, "its checkpoint")
            except ToolError as error:
                reason = str(error)
    raise ToolError(reason)


def _intact(item: Input, what: str) -> Checkpoint:
    try:
        if item.path and (item.path.exists() or not item.hub_id):
            checkpoint = open_checkpoint(item.path)
        else:
            checkpoint = open_checkpoint(item.hub_id or "", item.revision)
    except ToolError as error:
        raise ToolError(f"{what} cannot be opened: {error}") from error
    if not is_as_recorded(checkpoint, item.sha256):
        raise ToolError(f"{what}, {checkpoint.source.name}, has changed since it was used")
    return checkpoint


def _ancestry(items: Iterable[Input]) -> Iterator[Input]:
    for item in items:
        yield item
        yield from _ancestry(item.manifest.inputs if item.manifest else ())


def _earlier_calibration(source: Input) -> list[Input]:
    """A package's manifest names no rows, but those of the checkpoints before it do."""
    items = list(_ancestry([source]))
    for item in tuple(items):
        if item is not source and item.path and item.manifest:
            with suppress(ToolError, OSError):
                if (made := read_manifest(item.path)).output == item.manifest.output:
                    items += made.inputs
    found = {(item.sha256, item.path): item for item in items if item.role == "calibration"}
    return list(found.values())


def resembles_calibration(data: Rows, source: Input, own: Iterable[Rows | Input]) -> bool:
    """Whether rows calibrated a step, were drawn from a file that did, or repeat such rows."""
    own = list(own)
    used = [item.source if isinstance(item, Rows) else item for item in own]
    earlier = _earlier_calibration(source)

    made = data.source.manifest
    roles = {item.role for item in _ancestry([source, *used])}
    if made and made.tool.name == "ckpt-run" and roles & {OWN_ROWS, "author"}:
        return True  # the model wrote both

    def texts(items: Iterable[Input]) -> set[str | None]:
        found = (item for item in _ancestry(items) if item.role in ("calibration", "source"))
        return {item.sha256 or item.hub_id for item in found} - {None}

    if texts([*used, *earlier]) & {data.source.sha256, *texts([data.source])}:
        return True
    files = [item for item in own if isinstance(item, Rows)]
    for item in (*earlier, *(item for item in own if isinstance(item, Input))):
        with suppress(ToolError, OSError):  # people delete their rows
            files += [read_rows(item.path)] if item.path and item.path.is_file() else []
    # Ends and not starts, which a template makes alike.
    seen = {hash(tuple(row.unpadded().input_ids[-_RUN:])) for rows in files for row in rows}
    repeated = sum(hash(tuple(row.unpadded().input_ids[-_RUN:])) in seen for row in data)
    return 4 * repeated >= len(data)


def loss_of(total: Mapping[str, Any]) -> float | None:
    """KL, or one less the cosine."""
    if isinstance(cosine := total.get("cosine"), int | float):
        return 1 - cosine
    kl = total.get("kl")
    return kl if isinstance(kl, int | float) else None


def lost_most(source: Input, step: str, total: Mapping[str, Any], own: float | None) -> str:
    """The step after which the recorded total rose most. One that has none is named together with
    the next, unless that is this `step`, and its `own` loss tells the two apart."""
    names, losses = [step], [loss_of(total)]
    item: Input | None = source
    while item and (made := item.manifest):
        recorded = made.results.get("total")
        if not isinstance(recorded, dict) or ("kl" in recorded) != ("kl" in total):
            recorded = {}  # a KL cannot be set against a cosine
        loss = loss_of(recorded)
        if loss is None and item is source and own is not None and losses[0] is not None:
            loss = max(0.0, losses[0] - own)
        names.insert(0, f"{made.tool.name} ({made.output.path.name})")
        losses.insert(0, loss)
        item = next((earlier for earlier in made.inputs if earlier.role == item.role), None)
    return _steepest(names, losses)


def _steepest(names: Sequence[str], losses: Sequence[float | None]) -> str:
    rises, group, before = {}, [], 0.0
    for name, loss in zip(names, losses, strict=True):
        group.append(name)
        if loss is not None:
            rises[" or ".join(group)] = loss - before if loss != before else 0.0
            group, before = [], loss
    return max(rises, key=rises.__getitem__)
