"""What a bundle and the package in it are called."""

import re

from manifest_common.manifest import Input


def model_id(model: Input) -> str:
    """The Hub id that the lineage began with, or else that first folder's name."""
    origin = model.origin()
    if origin.hub_id:
        return origin.hub_id
    path = origin.path or model.path
    if path is None:
        return "model"
    return path.parent.name if path.suffix == ".safetensors" else path.name


def bundle_name(model_id: str) -> str:
    """The last part of an id, as a file name that is safe on every system."""
    return re.sub(r"[^\w.-]+", "-", model_id.rpartition("/")[2]).strip(".-")[:100] or "model"
