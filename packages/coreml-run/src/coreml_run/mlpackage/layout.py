"""Finding the files of a package or a bundle, and naming what is there when it is neither."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ckpt_run.model.bundles import METADATA, SWIFT_DIR, TOKENIZER_DIR
from coreml_run.errors import PackageError
from coreml_run.mlpackage.parts import META, read_meta
from manifest_common.disk import files
from manifest_common.disk.hashing import list_files
from manifest_common.errors import ToolError
from manifest_common.model.layout import CONFIG, TOKENIZER_FILES, is_legal
from manifest_common.model.other_formats import other_format
from manifest_common.model.weight_files import refuse_adapter

MAX_SPECIFICATION_BYTES = 2**31 - 1  # protobuf's own limit
_SWIFT_FILES = ("LICENSE", "Package.swift", "Sources/Corefit/*.swift")


@dataclass(frozen=True)
class Bundle:
    """A folder with one package, and for a language model its tokenizer and `metadata.json`."""

    path: Path
    package_path: Path
    tokenizer_dir: Path | None
    metadata: dict[str, Any]
    parts: tuple[Path, ...] = ()
    """An anemll bundle's embeddings, chunks and head. Its `package_path` is the first of them."""


def read_bundle(folder: str | os.PathLike[str]) -> Bundle:
    """Locate a bundle's parts and read its `metadata.json`."""
    folder = Path(folder)
    if not folder.is_dir():
        raise _not_a_folder(folder)
    if folder.suffix == ".mlpackage":
        raise PackageError(f"{folder} is a package; give the bundle folder that holds it")
    described = (folder / METADATA).exists()
    metadata = _read_json(folder, METADATA) if described else {}
    if (folder / META).exists() or metadata.get("interface") == "anemll":
        parts = tuple(_find_part(folder, stem) for stem in _stems(folder))
        tokenizer_dir = folder if (folder / "tokenizer.json").exists() else None
        return Bundle(folder, parts[0], tokenizer_dir, metadata, parts)
    names = sorted(p.name for p in folder.glob("*.mlpackage") if not p.name.startswith("."))
    if (named := f"{metadata.get('bundle_name')}.mlpackage") in names:
        names = [named]
    if len(names) > 1:
        raise PackageError(f"{folder} holds several packages; name one of {', '.join(names)}")
    if not names:
        if compiled := sorted(folder.glob("*.mlmodelc")):
            raise _compiled(compiled[0])
        refuse_adapter(str(folder), [path.name for path in folder.glob("*")])
        _refuse_other_format(folder)
        raise PackageError(f"{folder} is neither an .mlpackage nor a folder that holds one")
    tokenizer = member(folder, folder, str(metadata.get("tokenizer_dir") or TOKENIZER_DIR))
    package = member(folder, folder, names[0])
    return Bundle(folder, package, tokenizer if tokenizer.is_dir() else None, metadata)


def _refuse_other_format(path: Path) -> None:
    found = other_format(path)
    if found and found.title != "Core ML":
        raise PackageError(
            f"{path} is in {found.title} format ({found.file}), not Core ML; make a package from "
            "its transformers model, with coreml-export-llm or `coreml-w8a8 convert`"
        )


def _stems(folder: Path) -> list[str]:
    return read_meta(member(folder, folder, META)).stems


def _find_part(folder: Path, stem: str) -> Path:
    if (path := member(folder, folder, f"{stem}.mlpackage")).is_dir():
        return path
    if (compiled := path.with_suffix(".mlmodelc")).exists():
        raise _compiled(compiled)
    raise PackageError(f"{folder} lacks {path.name}, which its {META} names")


def is_package_folder(folder: Path) -> bool:
    """Whether a folder is a package and nothing more, so that `--force` may replace it."""
    names = list_files(folder)
    return "Manifest.json" in names and all(
        name == "Manifest.json" or name.startswith("Data/") for name in names
    )


def is_bundle_folder(folder: Path) -> bool:
    """Whether a folder is a bundle and nothing more, so that `--force` may replace it."""
    try:
        name = _read_json(folder, METADATA)["bundle_name"]
        split = (folder / META).exists()
        stems = _stems(folder) if split else [name]
    except (PackageError, KeyError):
        return False
    own = {METADATA, "README.md", META}
    own |= {stem + suffix for stem in stems for suffix in (".mlpackage", ".mlmodelc")}
    place = "" if split else f"{TOKENIZER_DIR}/"
    patterns = [place + file for file in (*TOKENIZER_FILES, CONFIG, "token_decoder.json")]
    patterns += [f"{SWIFT_DIR}/{file}" for file in _SWIFT_FILES]
    return all(
        file.partition("/")[0] in own or any(fnmatchcase(file, known) for known in patterns)
        for file in list_files(folder)
        if not is_legal(file)
    )


def is_checkpoint(path: Path) -> bool:
    """Whether a path or a Hub id names a checkpoint, and not a package or a bundle."""
    if path.suffix in (".mlpackage", ".mlmodel", ".mlmodelc", ".zip"):
        return False
    if not path.is_dir():
        return path.suffix == ".safetensors" or not path.exists()
    # A repository of packages often has the model's config.json, but not its weights.
    packaged = any(path.glob("*.mlpackage")) or any(path.glob("*.mlmodelc"))
    return any(path.glob("*.safetensors")) or ((path / CONFIG).exists() and not packaged)


def find_package(path: Path) -> tuple[Path, Bundle | None]:
    """The package at `path`, or the one in the bundle there."""
    if not path.exists():
        raise PackageError(f"{path} does not exist")
    if path.suffix == ".mlmodelc" or (path / "coremldata.bin").exists():
        raise _compiled(path)
    if not path.is_dir():
        if path.suffix == ".mlmodel":
            return path, None
        raise _not_a_folder(path)
    if (path / "Manifest.json").exists() or path.suffix == ".mlpackage":
        return path, None
    bundle = read_bundle(path)
    return bundle.package_path, bundle


def find_specification(package: Path) -> Path:
    """The model file that the package's `Manifest.json` names. A bare .mlmodel is its own."""
    path = package
    if package.is_dir():
        manifest = _read_json(package, "Manifest.json")
        try:
            name = manifest["itemInfoEntries"][manifest["rootModelIdentifier"]]["path"]
        except (LookupError, TypeError):
            name = None
        if not isinstance(name, str):
            raise PackageError(f"{package / 'Manifest.json'} names no root model; it is damaged")
        path = member(package, package / "Data", name)
    require_content(path, "model specification")
    if path.stat().st_size > MAX_SPECIFICATION_BYTES:
        raise PackageError(f"{path} is larger than the 2 GiB limit for a specification")
    return path


def member(root: Path, folder: Path, name: str) -> Path:
    """`folder / name`, unless the name or a link on the way leads out of `root`."""
    try:
        path = files.member(root, (folder.relative_to(root) / name).as_posix())
        with suppress(FileNotFoundError, NotADirectoryError):
            path.lstat()
    except ToolError as error:
        raise PackageError(str(error)) from error
    except (OSError, ValueError) as error:
        raise PackageError(
            f"{root} names the file {name[:80]!r}, which cannot be opened"
        ) from error
    return path


def require_content(path: Path, role: str) -> None:
    """Refuse a file that is missing, or that is Git LFS's stand-in for the real one."""
    if not path.is_file():
        raise PackageError(f"the {role} {path} is missing; copy or download the whole package")
    with path.open("rb") as file:
        try:
            files.refuse_lfs_pointer(file.read(64), path)
        except ToolError as error:
            raise PackageError(str(error)) from error


def _read_json(folder: Path, name: str) -> dict[str, Any]:
    try:
        return files.read_json_object(files.member(folder, name))
    except ToolError as error:
        raise PackageError(str(error)) from error


def _not_a_folder(path: Path) -> PackageError:
    if not path.exists():
        return PackageError(f"{path} does not exist")
    require_content(path, "package")
    _refuse_other_format(path)
    if path.suffix == ".zip":
        return PackageError(f"{path} is an archive; unzip it and name the folder")
    return PackageError(f"{path} is a file, but an .mlpackage or a bundle is a folder")


def _compiled(path: Path) -> PackageError:
    return PackageError(
        f"{path} is a compiled model, which only Apple's runtime reads; "
        "use the .mlpackage that it was compiled from"
    )
