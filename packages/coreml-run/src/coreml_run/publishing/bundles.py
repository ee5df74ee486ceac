"""Writing the files around a bundle's package, and choosing those that a later step passes on."""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ckpt_run.model.bundles import METADATA, is_licence
from ckpt_run.tokenizer.bundling import BUNDLED_FILES, TOKEN_DECODER, tokenizer_files
from ckpt_run.tokenizer.loading import ModelTokenizer
from ckpt_run.tokenizer.settings import foreign_tokens
from ckpt_run.tokenizer.swift_rules import still_different
from coreml_run.mlpackage.layout import Bundle
from coreml_run.mlpackage.parts import META
from coreml_run.publishing import swift
from manifest_common.disk.files import member, write_json
from manifest_common.disk.hashing import list_files
from manifest_common.model.layout import matching
from manifest_common.model.source import ModelSource
from manifest_common.model.source_card import README
from manifest_common.terminal import console

_NAMED_IN_A_NOTE = 5


def write_bundle(
    folder: Path,
    metadata: Mapping[str, Any],
    tokenizer: Mapping[str, bytes],
    *,
    with_swift: bool = False,
) -> None:
    """Write the metadata, and the `tokenizer`'s files where it says. `write_card` comes last."""
    write_json(folder / METADATA, _without_watermark_key(metadata))
    files = {f"{metadata['tokenizer_dir']}/{name}": data for name, data in tokenizer.items()}
    if with_swift:
        files |= swift.package_files()
    for name, data in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        if path.name == "tokenizer.json" and (kinds := still_different(json.loads(data))):
            console.warn(
                f"plain swift-transformers may give text with {' or '.join(kinds)} other ids than "
                "Python does, and no rewrite of this tokenizer.json avoids that"
            )


def _without_watermark_key(metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    """A client needs to know only that the model asks for a watermark. Its key is a secret."""
    settings = metadata.get("generation")
    if not isinstance(settings, Mapping) or "watermarking_config" not in settings:
        return metadata
    return {**metadata, "generation": {**settings, "watermarking_config": True}}


def carry_bundle(bundle: Bundle, folder: Path, changes: Mapping[str, Any], called: str) -> None:
    """Write again, around a new package in `folder`, what `bundle` has around its own.

    A new bundle's rules apply, since an earlier release or a user may have put more in.
    `called` names the result in the note on what is left out.
    """
    metadata = {**bundle.metadata, **changes}
    if bundle.tokenizer_dir:
        metadata["tokenizer_dir"] = bundle.tokenizer_dir.relative_to(bundle.path).as_posix()
    write_bundle(folder, metadata, carried_tokenizer(bundle), with_swift=_has_swift(bundle))
    carry_licences(bundle, folder)
    if (bundle.path / README).is_file():
        (folder / README).write_bytes(_carried_card(bundle))
    if foreign := sorted(set(list_files(bundle.path)).difference(_own_files(bundle))):
        console.note(f"Left out of {called}, since no client reads them: {_listed(foreign)}.")


def carry_licences(bundle: Bundle, folder: Path) -> None:
    for name in filter(is_licence, list_files(bundle.path)):
        shutil.copyfile(member(bundle.path, name), folder / name)


def carried_bytes(bundle: Bundle) -> int:
    """The least that `carry_bundle` writes: the tokenizer, the licence files and the Swift."""
    licences = [bundle.path / name for name in list_files(bundle.path) if is_licence(name)]
    tokenizer = carried_tokenizer(bundle).values()
    size = sum(path.stat().st_size for path in licences) + sum(map(len, tokenizer))
    return size + (swift.package_bytes() if _has_swift(bundle) else 0)


def _has_swift(bundle: Bundle) -> bool:
    """One from release 0.2 has none, and lacks the metadata that the package reads."""
    return (bundle.path / swift.MANIFEST).is_file()


def carried_tokenizer(bundle: Bundle) -> dict[str, bytes]:
    if bundle.tokenizer_dir is None:
        return {}
    files = tokenizer_files(ModelTokenizer(ModelSource(bundle.tokenizer_dir)))
    if not (bundle.tokenizer_dir / TOKEN_DECODER).exists():
        del files[TOKEN_DECODER]
    return files


def _carried_card(bundle: Bundle) -> bytes:
    """Release 0.2 spelled out a foreign token in a line of the card's Swift."""
    lines = member(bundle.path, README).read_bytes().splitlines(keepends=True)
    if bundle.tokenizer_dir:
        for text in foreign_tokens(ModelSource(bundle.tokenizer_dir)).values():
            escaped = text.replace("\\", "\\\\").replace('"', '\\"')
            literal = "".join(c if c.isprintable() else f"\\u{{{ord(c):X}}}" for c in escaped)
            spelled = f'"content": "{literal}"'.encode()
            lines = [line for line in lines if spelled not in line]
    return b"".join(lines)


def model_files(bundle: Bundle) -> list[str]:
    """The files of a bundle's packages, compiled or not, and the one that lists its parts."""
    stems = [package.stem for package in bundle.parts or [bundle.package_path]]
    models = tuple(f"{stem}.{kind}/" for stem in stems for kind in ("mlpackage", "mlmodelc"))
    return [name for name in list_files(bundle.path) if name.startswith(models) or name == META]


def _own_files(bundle: Bundle) -> set[str]:
    """The files of a bundle's folder that are known to belong to it."""
    names = list_files(bundle.path)
    own = {METADATA, README, *model_files(bundle), *filter(is_licence, names)}
    own.update(swift.package_files())
    if bundle.tokenizer_dir:
        place = bundle.tokenizer_dir.relative_to(bundle.path)
        own.update(matching(names, [(place / name).as_posix() for name in BUNDLED_FILES]))
    return own


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(map(console.printable, names[:_NAMED_IN_A_NOTE]))
    if len(names) > _NAMED_IN_A_NOTE:
        return f"{shown} and {len(names) - _NAMED_IN_A_NOTE:,} more"
    return shown
