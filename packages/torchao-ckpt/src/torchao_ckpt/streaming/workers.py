"""Work through a checkpoint's tensors on several cores."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from manifest_common.terminal import console

T = TypeVar("T")

# More than this only wait for the disk.
_MAX_WORKERS = 8


def worker_count(device: torch.device) -> int:
    return min(torch.get_num_threads(), _MAX_WORKERS) if device.type == "cpu" else 1


def for_each_tensor(
    work: Callable[[str], T], names: Sequence[str], description: str, device: torch.device
) -> list[T]:
    """Call `work` on each name, and return the results in order.

    A tensor to a core beats all cores on one tensor: reads and writes then run in parallel too,
    and no sum depends on the number of cores.
    """
    # Freeing one large block makes glibc keep smaller ones for reuse. Otherwise each slab comes
    # in fresh pages, which cost more than the arithmetic on them.
    bytes(30 * 2**20)
    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(
        worker_count(device), initializer=torch.set_num_threads, initargs=(1,)
    )
    try:
        return list(console.track(pool.map(work, names), description, len(names)))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
