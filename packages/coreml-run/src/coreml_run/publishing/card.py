"""A bundle's README as a Hub model card, with the source's licence files beside it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ckpt_run.device_memory import DeviceMemory
from ckpt_run.model.bundles import is_licence, licence_files
from ckpt_run.step import Draft
from coreml_run.publishing.commands import commands
from manifest_common.disk.hashing import list_files
from manifest_common.disk.sizes import format_size
from manifest_common.errors import ToolError
from manifest_common.manifest import Input
from manifest_common.model import hub
from manifest_common.model.layout import is_legal
from manifest_common.model.source import ModelSource
from manifest_common.model.source_card import FRONT_MATTER, README, read_card
from manifest_common.terminal import console

_Card = Mapping[str, Sequence[str]]

_TOTAL, _SIZE, _MADE = "**Total loss:** ", "- Size: ", "## How it was made\n"
_MEMORY = "- Memory on the device: "
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_IN_HUB_CACHE = re.compile(r"/models--(?:([\w.-]+?)--)?([\w.-]+)/snapshots/[0-9a-f]{40}(?:/|$)")
_LICENCE_ID = re.compile(r"[a-z0-9][a-z0-9.+-]*")
_LINK = re.compile(r"https://[^\s<>@]+")  # an @ would be a login
_LICENCE_FILES = re.compile(r"^(- Licence: .*\. )See .*\.$", re.MULTILINE)
_MARKUP = re.compile(r"[\\`*\[\]<>&|~$]|(?<![^\W_])_|_(?![^\W_])")


def write_card(
    folder: Path,
    draft: Draft,
    *,
    source: ModelSource | None,
    title: str,
    pipeline: str | None,
    usage: str,
    model_id: str | None = None,
    library: str = "coreml",
) -> None:
    """Finish a bundle: copy the licence files of `source`, and write `README.md`.

    `usage` is Markdown, from its first `## ` heading. `model_id` names the base model where the
    lineage has no Hub id.
    """
    import yaml

    if source:
        _copy_licences(source, folder)
    files = _licences_in(folder)
    models = list(_ancestors(draft.inputs))
    adapters = [i for m in models if m.manifest for i in m.manifest.inputs if i.role == "adapter"]
    base = _hub_id(models[-1]) if models else None
    if base is None and model_id and _REPOSITORY.fullmatch(model_id):
        base = model_id
    stated = [_card(item) for item in models]
    card = next((c for c in stated if c.get("license")), stated[-1] if stated else {})
    cards = [card, *(c for c in map(_card, adapters) if c.get("license"))]
    front: dict[str, Any] = _licence_keys(cards, files)
    if base:
        front |= {
            "base_model": base,
            "base_model_relation": "finetune" if adapters else "quantized",
        }
    # The Hub refuses any other value here.
    languages = [x for x in card.get("language", ()) if re.fullmatch("[a-z]{2,3}|code", x)]
    cut = _vocabulary_line(models)
    if languages and not cut:
        front["language"] = languages
    front["library_name"] = library
    if pipeline:
        front["pipeline_tag"] = pipeline
    front["tags"] = [library, "corefit"]

    facts = [f"- Base model: {_named(base, models[-1] if models else None)}"]
    facts += [f"- Adapter, merged: {_named(_hub_id(item), item)}" for item in adapters]
    if cut:
        facts.append(cut)
    facts += [f"- Licence: {_licence_line(cards, files)}", _size_line(folder)]
    if figures := draft.results.get("device_memory"):
        facts.append(_memory_line(DeviceMemory(**figures)))
    if not card.get("license"):
        console.note(f"The source's card names no licence, so the bundle's {README} says unknown.")
    parts = (
        f"---\n{yaml.safe_dump(front, sort_keys=False)}---",
        f"# {escape(title)}",
        _total_line(draft),
        "\n".join(facts),
        usage.strip(),
        f"{_MADE}\n{_script(draft)}",
    )
    (folder / README).write_bytes("\n\n".join(parts).encode(errors="replace") + b"\n")


def renew_card(folder: Path, draft: Draft) -> None:
    """After a step on a bundle, correct its card's total, size, licence files and commands."""
    text = (folder / README).read_text("utf-8-sig", errors="replace")
    if not FRONT_MATTER.match(text):  # as release 0.1 wrote it
        title = re.match(r"# (.*)\n", text)
        usage = re.sub(rf"(?m)^{re.escape(_TOTAL)}.*\n", "", text[title.end() if title else 0 :])
        name = title[1] if title else "Core ML model"
        write_card(folder, draft, source=None, title=name, pipeline="text-generation", usage=usage)
        return
    for pattern, new in (
        (rf"^{re.escape(_TOTAL)}.*", _total_line(draft)),
        (rf"^{_SIZE}.*", _size_line(folder)),
        (rf"^{_MADE}\s*```sh\n(?s:.*?)^```", f"{_MADE}\n{_script(draft)}"),
    ):
        text = re.sub(pattern, new.replace("\\", "\\\\"), text, count=1, flags=re.MULTILINE)
    text = re.sub(rf"(?m)^{_MEMORY}.*\n", "", text)  # it counted the earlier weights
    files = _files_sentence(_licences_in(folder))
    text = _LICENCE_FILES.sub(lambda line: line[1] + files, text, count=1)
    (folder / README).write_bytes(text.encode(errors="replace"))


def _copy_licences(source: ModelSource, folder: Path) -> None:
    licences = licence_files(source)
    for name, data in licences.items():
        (folder / name).write_bytes(data)
    for name in filter(is_legal, source.side_files()):
        if name not in licences:
            console.note(
                f"{console.printable(name)} is left out of the bundle. If it holds the model's "
                "terms, give it a usual name, such as LICENSE-MODEL.txt."
            )


def _licences_in(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir() if is_licence(path.name))


def escape(text: object) -> str:
    """Text that Markdown shows as it is, on one line."""
    return _MARKUP.sub(r"\\\g<0>", console.printable(text))


def _ancestors(inputs: Sequence[Input]) -> Iterator[Input]:
    """The models that the weights came through, nearest first, and past a merge to its base."""
    if item := next((i for i in inputs if i.role in ("model", "base")), None):
        yield item
        yield from _ancestors(item.manifest.inputs if item.manifest else ())


def _hub_id(item: Input) -> str | None:
    if item.hub_id or item.path is None:
        return item.hub_id
    cached = _IN_HUB_CACHE.search(item.path.as_posix())
    return "/".join(filter(None, cached.groups())) if cached else None


def _card(item: Input) -> _Card:
    """What was recorded. A manifest of release 0.1 has nothing, so then the card is read now."""
    if item.card or item.manifest or not (item.hub_id or item.path):
        return item.card or {}
    try:
        folder = item.path or hub.download(str(item.hub_id), item.revision, [README])
        return read_card(folder / README)
    except ToolError as error:
        console.warn(f"cannot read the source's licence: {error}")
        return {}


def _licence_keys(cards: Sequence[_Card], files: Sequence[str]) -> dict[str, Any]:
    """The Hub takes an id, or `other` with a name of the same form and a link."""
    stated = [text.lower() for card in cards for text in card.get("license") or ["unknown"]]
    ids = list(dict.fromkeys(text if _LICENCE_ID.fullmatch(text) else "other" for text in stated))
    keys: dict[str, Any] = {"license": ids[0] if len(ids) == 1 else ids}
    names = [name for card in cards for name in card.get("license_name", ())]
    names += [text for text in stated if not _LICENCE_ID.fullmatch(text)]
    if names and (name := re.sub("[^a-z0-9.]+", "-", names[0].lower()).strip("-")):
        keys["license_name"] = name
    for link in (link for card in cards for link in card.get("license_link", ())):
        if _LINK.fullmatch(link) or (link in files and link in ("LICENSE", "LICENSE.md")):
            keys.setdefault("license_link", link)
    return keys


def _licence_line(cards: Sequence[_Card], files: Sequence[str]) -> str:
    def name(card: _Card) -> str:
        names = ", ".join(card.get("license_name") or card.get("license") or ())
        links = [f" (<{link}>)" for link in card.get("license_link", ()) if _LINK.fullmatch(link)]
        return escape(names) + "".join(links) if names else "unknown: the source's card names none"

    line = "; for the adapter, ".join(map(name, cards))
    return f"{line}. {_files_sentence(files)}"


def _files_sentence(files: Sequence[str]) -> str:
    return f"See {', '.join(map(escape, files))}." if files else "No licence file is included."


def _named(hub_id: str | None, item: Input | None) -> str:
    if hub_id:
        at = ""
        if item and item.hub_id and item.revision:
            at = f", at commit {escape(item.revision[:12])}"
        return f"[{escape(hub_id)}](https://huggingface.co/{hub_id}){at}"
    return f"{escape(item.path.name)}, a local model" if item and item.path else "unknown"


def _vocabulary_line(models: Sequence[Input]) -> str | None:
    """After a cut, the model may no longer read the languages that the source's card lists."""
    results = [item.manifest.results for item in models if item.manifest]
    before, after = (
        [done[key] for done in results if type(done.get(key)) is int]
        for key in ("tokens_before", "tokens_after")
    )
    if not (before and after) or after[0] >= before[-1]:
        return None
    return f"- Vocabulary: cut from {before[-1]:,} to {after[0]:,} tokens, for one kind of text"


def _total_line(draft: Draft) -> str:
    total = draft.results.get("total")
    if total and re.search(r"[/\\]", total.get("skipped") or ""):  # it names a path
        total = {"skipped": "its manifest says why"}
    line = escape(console.format_total(total))
    return _TOTAL + line.replace("\\`", "`")  # it may quote a command


def _size_line(folder: Path) -> str:
    names = [name for name in list_files(folder) if ".mlpackage/" in name or ".aimodel/" in name]
    size = sum((folder / name).stat().st_size for name in names)
    return f"{_SIZE}{format_size(size)} ({size:,} bytes), without the tokenizer"


def _memory_line(memory: DeviceMemory) -> str:
    (_, total), *parts = memory.table_rows()
    return f"{_MEMORY}{total} ({'; '.join(f'{name.strip()}: {size}' for name, size in parts)})"


def _script(draft: Draft) -> str:
    return "\n".join(("```sh", *commands(draft), "```"))
