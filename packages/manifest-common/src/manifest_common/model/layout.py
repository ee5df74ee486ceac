"""Which files make up a Hugging Face model folder."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from manifest_common.disk.files import member, read_json
from manifest_common.disk.hashing import list_files
from manifest_common.errors import ToolError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MODULES = "modules.json"

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "spm.model",
    "sentencepiece.bpe.model",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
# Only the tokenizer classes of a few families read these.
RARE_VOCABULARIES = (
    "tekken.json", "tiktoken.model", "sentencepiece.model", "spm_char.model", "source.spm",
    "target.spm", "target_vocab.json", "vocab-src.json", "vocab-tgt.json", "bpe.codes", "dict.txt",
    "prophetnet.tokenizer",
)  # fmt: skip
PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)
# With the weights, these decide a model's outputs. Numbered folders are sentence-transformers'.
DEFINING_FILES = (CONFIG, *TOKENIZER_FILES, MODULES, "[0-9]_*/config.json", f"[0-9]_*/{WEIGHTS}")
# What travels with the weights under a fixed name.
SIDE_FILES = (
    *DEFINING_FILES,
    "generation_config.json",
    *PROCESSOR_FILES,
    *RARE_VOCABULARIES,
    *("entity_vocab.json", "normalizer.json", "emoji.json", "byte_maps.json"),
    *("word_shape.json", "word_pronunciation.json"),
    "sentence_*_config.json",
    "config_sentence_transformers.json",
    "config_setfit.json",
    "decision_config.json",
    "judge_config.json",
    "calibration.json",
)
SHARD = re.compile(r"-\d+-of-0*(\d+)\.(safetensors|bin)$")
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".joblib")

_TERMS = r"(licen[cs]es?|notices?|copying|use[-_ ]policy|terms[-_ ]of[-_ ]use)"
_WHOSE = r"(model|weights|code|third[-_ ]?party|acceptable|community|agreement|mit|apache[-\d.]*)"
# These travel between checkpoints. A bundle, which is published, takes fewer.
_LEGAL = re.compile(
    r"(LICENSE|NOTICE)[^/]*"
    r"|([\w .-]*[-_ ])?(LICEN[CS]ES?|NOTICES?|COPYING)([-_ ][\w -]*)?(\.txt)?(\.adapter)*"
    rf"|(?i:({_WHOSE}[-_ ]?)*{_TERMS}([-_ ]{_WHOSE})*(\.txt)?(\.adapter)*)"
    rf"|(?i:([\w .-]*[-_ ])?{_TERMS}([-_ ][\w -]*)?\.(md|rst|pdf|html)(\.adapter)*)"
)
_LABELS = re.compile(
    r"(labels?|class(es)?|class_labels|id(2|_to_)label|label(2|_to_)id|tags)"
    r"([_-]?(map|mapping|names|list|encoder))?\.(json|txt|csv|tsv|ya?ml|npy)"
)
_HEAD_FOLDER = re.compile(r"(\w+_)?heads?|classifier")
# These formats hold data or a converted model too, so there the name has to say that it is a head.
_HEAD_ELSEWHERE = re.compile(
    r".*(head|classifier|linear|dense|probe|projection|readout).*\.(npy|npz|h5|keras|msgpack|onnx)"
)
# The model itself in another format or precision, and a trainer's state.
_NO_HEAD = re.compile(
    r"(model|consolidated)(\.(b?fp?\d+|\d+))?\.safetensors|consolidated\.[\d.]*pth?"
    r"|pytorch_model(\.b?fp?\d+|_fsdp(_\d+)?)?\.bin|(openvino|ggml).*|.*tokenizer.*|.*_args\.\w+"
    r"|(optimizer|scheduler|scaler|sampler|rng_state|random_states|trainer_state).*"
)


def matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """The names that match a pattern, sorted. A `*` never matches across folders."""
    depths = [(pattern, pattern.count("/")) for pattern in patterns]
    return sorted(
        n for n in names if any(n.count("/") == d and fnmatchcase(n, p) for p, d in depths)
    )


def is_legal(name: str) -> bool:
    """Whether a file at the top of a model's folder is its licence, a notice or a use policy."""
    return _LEGAL.fullmatch(name) is not None


def read_modules(folder: Path) -> list[dict[str, Any]]:
    """The sentence-transformers modules in `modules.json`. Each has a `type` and a `path`."""
    if not (path := member(folder, MODULES)).is_file():
        return []
    modules = read_json(path)
    if not isinstance(modules, list) or not all(
        isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("type", "path"))
        for entry in modules
    ):
        raise ToolError(f"{path} must list modules, each with a `type` and a `path`")
    for entry in modules:
        member(folder, entry["path"] or ".")
    return modules


def _module_folders(folder: Path) -> tuple[str, ...]:
    return tuple({f"{PurePosixPath(entry['path'])}/" for entry in read_modules(folder)} - {"./"})


def local_names(folder: Path) -> list[str]:
    """The files that may be part of a model. Other subfolders can be vast, so are left out."""
    modules = {path.partition("/")[0] for path in _module_folders(folder)}
    names = []
    for entry in folder.iterdir() if folder.is_dir() else ():
        if entry.is_file():
            names.append(entry.name)
        elif (
            entry.name in (*modules, "additional_chat_templates")
            or fnmatchcase(entry.name, "[0-9]_*")
            or _HEAD_FOLDER.fullmatch(entry.name)
        ):
            names += [f"{entry.name}/{n}" for n in list_files(entry) if (entry / n).is_file()]
    return names


def fixed_parts(folder: Path, names: Collection[str]) -> list[str]:
    """The settings, tokenizer, labels, licence and modules among a model's file `names`."""
    modules = _module_folders(folder)
    listed = [n for n in names if n.startswith(modules) or _LABELS.fullmatch(n) or is_legal(n)]
    return _without_twins({*matching(names, SIDE_FILES), *listed}, names)


def loose_weights(folder: Path, names: Collection[str]) -> list[str]:
    """The files that may hold a head, for all that their names say."""

    def may_hold_a_head(name: str) -> bool:
        if "/" in name:
            weights = name.endswith((".safetensors", *PICKLES))
            return weights and bool(_HEAD_FOLDER.fullmatch(name.partition("/")[0]))
        if _NO_HEAD.fullmatch(name) or SHARD.search(name):
            return False
        return name.endswith((".safetensors", *PICKLES)) or bool(_HEAD_ELSEWHERE.fullmatch(name))

    modules = _module_folders(folder)
    found = [name for name in names if may_hold_a_head(name) and not name.startswith(modules)]
    return _without_twins(found, names)


def with_settings(heads: Iterable[str], names: Collection[str]) -> list[str]:
    """Heads, each with the JSON file that is named after it or lies in its folder."""
    found = set(heads)
    for head in map(PurePosixPath, heads):
        stem = head.with_suffix("")
        found |= {f"{stem}.json", f"{stem}_config.json", str(head.parent / CONFIG)}
    return sorted(found.intersection(names))


def _without_twins(found: Iterable[str], names: Collection[str]) -> list[str]:
    """Leave out each pickle that has been converted: loaders prefer the safetensors beside it."""

    def twin(name: str) -> str:
        return re.sub(r"pytorch_model$", "model", name.rpartition(".")[0]) + ".safetensors"

    return sorted(n for n in found if not (n.endswith(PICKLES) and twin(n) in names))


def is_checkpoint_folder(folder: Path) -> bool:
    """Whether a folder holds weights and nothing that the tools would not write again."""
    names = set(list_files(folder))
    weights = matching(names, ("*.safetensors", "*.index.json"))
    parts = fixed_parts(folder, names) + with_settings(loose_weights(folder, names), names)
    return bool(weights) and names <= {*weights, *(n for n in parts if not n.endswith(PICKLES))}
