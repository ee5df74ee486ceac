"""Downloads from the Hugging Face Hub, and their failures in plain words."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from manifest_common.errors import ToolError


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


@contextmanager
def hub_errors(hub_id: str, revision: str | None = None) -> Iterator[None]:
    """Turn whatever the Hub client raises into one error that names the cause."""
    try:
        yield
    except ToolError:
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
