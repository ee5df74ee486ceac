"""Open a checkpoint by its headers. From the Hub that takes range requests, not a download."""

from concurrent.futures import ThreadPoolExecutor

from manifest_common.disk.files import StrPath
from manifest_common.model.checkpoint import Checkpoint, assemble, open_checkpoint
from manifest_common.model.source import locate_model

_PARALLEL_REQUESTS = 8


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
