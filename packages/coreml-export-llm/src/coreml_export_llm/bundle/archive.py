"""A bundle's zip."""

from __future__ import annotations

import shutil
import zipfile
from pathlib import Path

from ckpt_run.format.deflating import weights_compressor
from manifest_common.disk.hashing import list_files

ZIP_KIND = "bundle-zip"
ZIP_CHECK = "zip_bytes"
ZIP_LIMIT = "max_download_bytes"  # in a bundle's results, for a later `compile`


def zip_path(bundle: Path) -> Path:
    return bundle.with_name(f"{bundle.name}.zip")


def write_zip(folder: Path, path: Path) -> None:
    """Archive a newly written bundle, at the root. A compiled model replaces its package."""
    replaced = tuple(f"{model.stem}.mlpackage/" for model in folder.glob("*.mlmodelc"))
    with zipfile.ZipFile(path, "w") as archive:
        for name in list_files(folder):
            if name.startswith(replaced):
                continue
            entry = zipfile.ZipInfo(name)  # dated 1980, so the bytes do not depend on the clock
            entry.create_system, entry.external_attr = 3, 0o100644 << 16
            entry.file_size = (folder / name).stat().st_size  # decides on ZIP64
            entry.compress_type = zipfile.ZIP_DEFLATED
            with (folder / name).open("rb") as source, archive.open(entry, "w") as target:
                if name.endswith("weight.bin"):
                    # zipfile has no setting for zlib's strategy.
                    target._compressor = weights_compressor()  # type: ignore[attr-defined]
                shutil.copyfileobj(source, target, 2**20)
