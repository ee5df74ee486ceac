"""Run a Hugging Face checkpoint a block at a time, and measure it against another."""

from typing import TYPE_CHECKING

from manifest_common.lazy import lazy_exports

if TYPE_CHECKING:
    from ckpt_run.measuring.comparison import compare_checkpoints as compare_checkpoints
    from ckpt_run.measuring.fidelity import Fidelity as Fidelity
    from ckpt_run.measuring.reference import Reference as Reference
    from ckpt_run.merging.command import merge as merge
    from ckpt_run.sampling.rows import sample as sample
    from ckpt_run.sampling.rows import sample_rows as sample_rows

__all__, __getattr__ = lazy_exports(__name__)
