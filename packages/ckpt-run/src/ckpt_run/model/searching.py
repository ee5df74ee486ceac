"""How a model's files say that it searches: by vectors or by pairs, and with which prompts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from ckpt_run.model import facts
from ckpt_run.model.text_settings import (
    MODEL_CONFIG,
    bundle_metadata,
    read_prompts,
    read_text_settings,
)
from manifest_common.model.layout import CONFIG
from manifest_common.model.source import ModelSource

Searcher = Literal["embedder", "reranker"]

# sentence-transformers looks for these names, in this order.
_QUERY, _PASSAGE = ("query",), ("document", "passage", "corpus")


@dataclass(frozen=True)
class Prompts:
    """What goes before an embedder's queries and its passages. None is one that is not set."""

    query: str | None = None
    passage: str | None = None

    @classmethod
    def among(cls, saved: Mapping[str, str], default: str) -> "Prompts":
        """The default prompt serves a role that has none, unless it is the other role's."""
        own = [next(filter(None, map(saved.get, names)), None) for names in (_QUERY, _PASSAGE)]
        spare = default if default and default not in own else None
        return cls(own[0] or spare, own[1] or spare)

    def over(self, others: "Prompts") -> "Prompts":
        query = others.query if self.query is None else self.query
        return Prompts(query, others.passage if self.passage is None else self.passage)

    def saved_in(self, saved: Mapping[str, str]) -> dict[str, str]:
        """A model's prompts by name, with those of these that are set."""
        found = dict(saved)
        for names, prompt in ((_QUERY, self.query), (_PASSAGE, self.passage)):
            if prompt is not None:
                found |= dict.fromkeys([names[0], *(n for n in names if n in saved)], prompt)
        return found if any(found.values()) else {}


@dataclass(frozen=True)
class SearchSettings:
    prompts: Prompts
    similarity: str

    @classmethod
    def of(cls, source: ModelSource) -> "SearchSettings":
        return cls(search_prompts(source), read_similarity(source))


def search_prompts(source: ModelSource) -> Prompts:
    return Prompts.among(read_prompts(source), read_text_settings(source).prompt)


def read_similarity(source: ModelSource) -> str:
    named = (source.read_json(MODEL_CONFIG) or {}).get("similarity_fn_name")
    return str(named or "cosine").removesuffix("_product")


def searcher_of(source: ModelSource) -> Searcher | None:
    """None if the files of a model, or of a bundle's tokenizer, show it to be neither."""
    if bundled := bundle_metadata(source):
        task, scores = bundled.get("task"), len(bundled.get("labels") or ())
        pools = task == "embed"
    else:
        config = source.read_json(CONFIG) or {}
        task = facts.head_task(str((config.get("architectures") or [""])[0]))
        scores = len(config.get("id2label") or ()) or config.get("num_labels", 0)
        pools = any(module["type"].endswith(".Pooling") for module in source.modules)
    if task == "classify":
        return "reranker" if scores == 1 else None
    return "embedder" if pools else None
