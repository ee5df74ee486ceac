"""The tokenizer's files for fewer tokens, under new ids."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from ckpt_prune.vocabulary.pieces import halves, merged
from manifest_common.errors import ToolError
from manifest_common.model.layout import RARE_VOCABULARIES, TOKENIZER_FILES
from manifest_common.model.source import ModelSource

NewId = Callable[[int], int]
Numbers = Mapping[int, int]  # the new id of each token that stays

# SentencePiece's own files would be a second, stale tokenizer. Loaders take tokenizer.json first.
LEFT_OUT = (*(name for name in TOKENIZER_FILES if name.endswith(".model")), *RARE_VOCABULARIES)


def ids_seen(renumber: Callable[[NewId], object]) -> set[int]:
    """The ids that a rewrite would ask for, so that finding and changing them cannot disagree."""
    found = set()

    def note(index: int) -> int:
        found.add(index)
        return index

    renumber(note)
    return found


def frame_ids(data: Any) -> set[int]:
    return ids_seen(lambda new_id: _renumber_frame(data, new_id))


def _renumber_frame(data: Any, new_id: NewId) -> dict[str, Any]:
    """The parts of `tokenizer.json` that name ids outside the vocabulary itself."""
    padding = data.get("padding")
    return {
        "post_processor": _processor(data.get("post_processor"), new_id),
        "padding": padding and padding | {"pad_id": new_id(padding["pad_id"])},
    }


def _processor(step: Any, new_id: NewId) -> Any:
    if step is None or (kind := step.get("type")) == "ByteLevel":
        return step
    if kind == "Sequence":
        return step | {"processors": [_processor(inner, new_id) for inner in step["processors"]]}
    if kind in ("BertProcessing", "RobertaProcessing"):
        return step | {key: [step[key][0], new_id(step[key][1])] for key in ("sep", "cls")}
    if kind == "TemplateProcessing":
        specials = step["special_tokens"].items()
        renumbered = {name: s | {"ids": list(map(new_id, s["ids"]))} for name, s in specials}
        return step | {"special_tokens": renumbered}
    raise ToolError(
        f"tokenizer.json has a post-processor of type {kind}, whose ids cannot be found"
    )


def cut_tokenizer(data: Any, numbers: Numbers) -> dict[str, Any]:
    model = dict(data["model"])
    if isinstance(model["vocab"], list):
        model["vocab"] = [entry for index, entry in enumerate(model["vocab"]) if index in numbers]
        model["unk_id"] = numbers.get(model.get("unk_id", -1))
    else:
        model["vocab"] = _renumbered(model["vocab"], numbers)
    if "merges" in model:

        def stays(left: str, right: str) -> bool:
            return all(t in model["vocab"] for t in (left, right, merged(model, left, right)))

        model["merges"] = [merge for merge in model["merges"] if stays(*halves(merge))]
    added = [
        t | {"id": numbers[t["id"]]} for t in data.get("added_tokens") or () if t["id"] in numbers
    ]
    return {
        **data,
        **_renumber_frame(data, numbers.__getitem__),
        "added_tokens": added,
        "model": model,
    }


def tokenizer_files(source: ModelSource, data: Any, numbers: Numbers) -> dict[str, bytes]:
    """`tokenizer.json`, and each older file of the vocabulary that the model has."""
    cut, present = cut_tokenizer(data, numbers), source.side_files(TOKENIZER_FILES)
    model = cut["model"]
    vocabulary = model["vocab"]
    if isinstance(vocabulary, list):
        vocabulary = {entry[0]: index for index, entry in enumerate(vocabulary)}
    merges = (" ".join(halves(merge)) for merge in model.get("merges", ()))
    older = {
        "vocab.txt": "".join(f"{token}\n" for token in vocabulary),
        "vocab.json": _compact(vocabulary),
        "merges.txt": "".join(f"{line}\n" for line in ("#version: 0.2", *merges)),
        "added_tokens.json": _compact(_renumbered(source.read_json("added_tokens.json"), numbers)),
    }
    texts = {name: text for name, text in older.items() if name in present}
    texts["tokenizer.json"] = _compact(cut)
    return {name: text.encode() for name, text in texts.items()}


def _renumbered(ids: Mapping[str, int] | None, numbers: Numbers) -> dict[str, int]:
    kept = sorted(
        (numbers[index], token) for token, index in (ids or {}).items() if index in numbers
    )
    return {token: index for index, token in kept}


def _compact(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
