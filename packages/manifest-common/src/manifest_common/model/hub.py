"""Downloads from the Hugging Face Hub, and their failures in plain words."""

import errno
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from manifest_common.errors import ToolError
from manifest_common.model.headers import Header, header_length, parse_header

# Most headers fit in the first request.
FIRST_REQUEST_BYTES = 2**17
_TIMEOUT_SECONDS = 30
_ATTEMPTS = 4
_LONGEST_WAIT_SECONDS = 10
_BUSY = (429, 500, 502, 503, 504)
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")


class NoRanges(Exception):
    """The server answers, but not with the bytes that were asked for."""


def download(hub_id: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """Fetch the matching files into the Hub cache. The folder returned is named by the commit."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class SlowDownloadsOnly(tqdm):
        def __init__(self, *args: Any, **settings: Any) -> None:
            settings |= {"delay": 1, "leave": False}
            super().__init__(*args, **settings)  # type: ignore[no-untyped-call]

    with hub_errors(hub_id, revision):
        folder = snapshot_download(
            hub_id, revision=revision, allow_patterns=list(patterns), tqdm_class=SlowDownloadsOnly
        )
    return Path(folder)


def file_names(hub_id: str, commit: str | None) -> list[str] | None:
    """Every file of a commit. None if the Hub is out of reach and the cache has no list."""
    from huggingface_hub import errors, get_cached_repo_tree, list_repo_files

    try:
        return [file.path for file in get_cached_repo_tree(hub_id, revision=commit)]
    except errors.CachedRepoTreeNotFoundError:
        try:
            with hub_errors(hub_id, commit):
                return list_repo_files(hub_id, revision=commit)
        except ToolError:
            return None


def fetch_header(hub_id: str, commit: str | None, name: str, path: Path) -> Header:
    """The header of the file `name`, which a download would put at `path`, by range requests.

    The Hub client's own parser gives neither the tensors' places nor the file's size, never asks
    again, and would hold a whole file in memory if a server ignored the range.
    """
    start, size = _fetch(hub_id, commit, name, 0, FIRST_REQUEST_BYTES)
    end = 8 + header_length(start[:64], size, path)
    if end > len(start):
        start += _fetch(hub_id, commit, name, len(start), end)[0]
    return parse_header(start[8:end], size, path)


def _fetch(hub_id: str, commit: str | None, name: str, start: int, stop: int) -> tuple[bytes, int]:
    """Return bytes `start` to `stop` of a file, as far as it goes, and its whole size."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    url = hf_hub_url(hub_id, name, revision=commit)
    headers = build_hf_headers(library_name="corefit")
    headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    # The Hub client's own retries wait in silence for as long as the server says.
    attempt = 0
    while True:
        attempt += 1
        # Streamed, so that a server that ignores the range cannot fill the memory.
        with (
            hub_errors(hub_id, commit),
            get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
            ) as response,
        ):
            if response.headers.get("x-error-code") == "EntryNotFound":
                raise ToolError(f"{hub_id}: the file {name} is missing")
            asked = response.headers.get("retry-after", "")
            wait = int(asked) if asked.isdecimal() else attempt
            patient = attempt < _ATTEMPTS and wait <= _LONGEST_WAIT_SECONDS
            if response.status_code not in _BUSY or not patient:
                return _read_range(response, start, stop)
        time.sleep(wait)


def _read_range(response: Any, start: int, stop: int) -> tuple[bytes, int]:
    from huggingface_hub.utils import hf_raise_for_status  # type: ignore[attr-defined]

    if response.status_code in (*_BUSY, 401, 403, 404):
        hf_raise_for_status(response)
    sent = _CONTENT_RANGE.fullmatch(response.headers.get("content-range", ""))
    if response.status_code != 206 or not sent or int(sent[1]) != start:
        raise NoRanges
    data = bytearray()
    for chunk in response.iter_bytes():
        data += chunk
        if len(data) > stop - start:
            break
    if len(data) != min(stop, int(sent[3])) - start:
        raise NoRanges
    return bytes(data), int(sent[3])


@contextmanager
def hub_errors(hub_id: str, revision: str | None = None) -> Iterator[None]:
    """Turn whatever the Hub client raises into one error that names the cause."""
    try:
        yield
    except (ToolError, NoRanges):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
            raise  # the cache's disk, not the Hub
        raise ToolError(_explain(error, hub_id, revision)) from error


def _explain(error: BaseException, hub_id: str, revision: str | None) -> str:
    from huggingface_hub import errors

    cause = error.__cause__ or error  # "not in the cache" wraps the reason why
    for candidate in (error, cause):
        status = getattr(getattr(candidate, "response", None), "status_code", None)
        if status == 429:
            return (
                f"{hub_id}: the Hub's rate limit is reached (429); "
                "try again in a few minutes, or run `hf auth login` for a higher limit"
            )
        if isinstance(candidate, errors.GatedRepoError):
            return f"{hub_id} is gated; accept its terms on the Hub, then run `hf auth login`"
        if isinstance(candidate, errors.RevisionNotFoundError):
            return f"{hub_id} has no revision {revision!r}; check --revision"
        if isinstance(candidate, errors.HFValidationError) or status in (401, 403, 404):
            return (
                f"{hub_id} is neither a local path nor a Hub repository that you can read; "
                "check the spelling, or run `hf auth login` if it is private"
            )
    reason = (str(cause).splitlines() or [type(cause).__name__])[0][:120]
    return (
        f"{hub_id} is not a local path or in the Hub cache, and the Hub cannot be reached "
        f"({reason}); check the spelling, the network and HF_HUB_OFFLINE"
    )
