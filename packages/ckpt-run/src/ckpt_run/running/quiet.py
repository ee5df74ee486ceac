"""Import the frameworks without their noise, and without collecting their objects."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from manifest_common.terminal import console


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Importing torchao logs warnings about CUDA extensions, through PyTorch's own handlers."""
    previous, collecting = logging.root.manager.disable, gc.isenabled()
    logging.disable(max(previous, logging.WARNING))
    gc.disable()  # its passes over what the imports create would take over a second
    try:
        yield
    finally:
        logging.disable(previous)
        if console.in_command():
            gc.freeze()
        if collecting:
            gc.enable()
