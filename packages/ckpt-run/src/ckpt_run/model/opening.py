"""Opening a checkpoint with no more of a download than it takes to refuse it, or to plan."""

from concurrent.futures import ThreadPoolExecutor

from ckpt_run.model import foreign
from manifest_common.disk.files import StrPath
from manifest_common.model.checkpoint import Checkpoint, assemble, open_checkpoint
from manifest_common.model.layout import CONFIG
from manifest_common.model.source import ModelSource, locate_model

_PARALLEL_REQUESTS = 8


def open_model(model: StrPath | ModelSource, revision: str | None = None) -> Checkpoint:
    """`open_checkpoint` for a step that reads the weights, so another library's are refused."""
    source = model if isinstance(model, ModelSource) else locate_model(model, revision)
    config = source.read_json(CONFIG) or {}
    foreign.refuse_quantization(source.name, foreign.stated_quantization(config))
    checkpoint = open_checkpoint(source)
    foreign.require_native(checkpoint)
    return checkpoint


def open_headers(model: StrPath, revision: str | None = None) -> Checkpoint:
    """Like `open_checkpoint`, except that a Hub model's weight files may not be on disk yet."""
    source = locate_model(model, revision)
    if not source.hub_id:
        return open_checkpoint(source)
    weights = source.weights()
    pool = ThreadPoolExecutor(_PARALLEL_REQUESTS)
    try:
        headers = dict(zip(weights.files, pool.map(source.header, weights.files), strict=True))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return assemble(source, weights, headers)
