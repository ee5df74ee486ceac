"""Open a checkpoint by its headers. From the Hub that takes range requests, not a download."""

import re
from concurrent.futures import ThreadPoolExecutor

from manifest_common.disk.files import StrPath, member
from manifest_common.errors import ToolError
from manifest_common.model.checkpoint import Checkpoint, assemble, open_checkpoint, read_index
from manifest_common.model.headers import Header, header_length, parse_header, read_header
from manifest_common.model.layout import WEIGHTS
from manifest_common.model.source import ModelSource, locate_model
from manifest_common.terminal import console

# Most headers fit in the first request.
FIRST_REQUEST_BYTES = 2**17
_PARALLEL_REQUESTS = 8
_TIMEOUT_SECONDS = 30
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")


class _NoRangeError(Exception):
    """The server did not send the bytes that were asked for."""

    def __init__(self, missing: str | None = None) -> None:
        self.missing = missing


def open_headers(model: StrPath, revision: str | None = None) -> Checkpoint:
    """Like `open_checkpoint`, except that a Hub model's weight files may not be on disk yet."""
    source = locate_model(model, revision)
    if not source.hub_id:
        return open_checkpoint(source)
    listed = read_index(source.folder)
    names = sorted(set(listed.values())) or [WEIGHTS]
    pool = ThreadPoolExecutor(_PARALLEL_REQUESTS)
    try:
        headers = list(pool.map(lambda name: _header(source, name), names))
    except _NoRangeError as error:
        if listed and error.missing:
            raise ToolError(f"{source.name}: the shard {error.missing} is missing") from None
        headers = []
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    if headers:
        return assemble(source, dict(zip(names, headers, strict=True)), listed)
    # The download also finds oddly named weights, and explains a real failure.
    console.note(f"cannot read the headers of {source.name} alone; downloading its weights")
    return open_checkpoint(source)


def _header(source: ModelSource, name: str) -> Header:
    path = member(source.folder, name)
    if path.is_file():
        return read_header(path)
    start, size = _fetch(source, name, 0, FIRST_REQUEST_BYTES)
    end = 8 + header_length(start[:64], size, path)
    if end > len(start):
        start += _fetch(source, name, len(start), end)[0]
    return parse_header(start[8:end], size, path)


def _fetch(source: ModelSource, name: str, start: int, stop: int) -> tuple[bytes, int]:
    """Return bytes `start` to `stop` of a file, as far as it goes, and its whole size."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    url = hf_hub_url(str(source.hub_id), name, revision=source.revision)
    headers = build_hf_headers(library_name="corefit")
    headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    data = bytearray()
    try:
        # Streamed, so that a server that ignores the range cannot fill the memory.
        with get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
        ) as response:
            if response.headers.get("x-error-code") == "EntryNotFound":
                raise _NoRangeError(missing=name)
            sent = _CONTENT_RANGE.fullmatch(response.headers.get("content-range", ""))
            if response.status_code != 206 or not sent or int(sent[1]) != start:
                raise _NoRangeError
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > stop - start:
                    break
    except _NoRangeError:
        raise
    except Exception as error:
        raise _NoRangeError from error
    size = int(sent[3])
    if len(data) != min(stop, size) - start:
        raise _NoRangeError
    return bytes(data), size
