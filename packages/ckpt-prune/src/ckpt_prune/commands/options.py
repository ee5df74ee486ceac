"""The options of `prune`. One that could have no effect is refused."""

from dataclasses import dataclass
from typing import TypedDict

from ckpt_prune.cuts.selection import Selection
from ckpt_prune.scoring.calibration import judged_task
from ckpt_prune.structure.anatomy import Anatomy
from ckpt_run.limits import Limit, TotalLimits
from ckpt_run.model.shards import DEFAULT_MAX_SHARD_SIZE
from manifest_common.disk.files import StrPath
from manifest_common.disk.sizes import parse_size
from manifest_common.errors import UsageError


class Flags(TypedDict, total=False):
    """The keyword arguments of `plan` and `prune`. `Options` has their defaults."""

    calib: StrPath | None
    repair: bool
    keep_vision: bool
    max_shard_size: int | str
    max_kl: float | None
    data: StrPath | None
    max_total_kl: Limit
    min_total_cosine: Limit
    verify: bool
    revision: str | None
    device: str
    dtype: str


@dataclass
class Options:
    selection: Selection
    calib: StrPath | None = None
    repair: bool = True
    keep_vision: bool = False
    max_shard_size: int | str = DEFAULT_MAX_SHARD_SIZE
    max_kl: float | None = None
    data: StrPath | None = None
    max_total_kl: Limit = None
    min_total_cosine: Limit = None
    verify: bool = True
    revision: str | None = None
    device: str = "cpu"
    dtype: str = "float32"

    def __post_init__(self) -> None:
        self.shard_bytes = parse_size(str(self.max_shard_size))
        self.limits = TotalLimits.parse(self.max_total_kl, self.min_total_cosine)
        need_rows = {
            "--max-kl": self.max_kl is not None,
            "--no-repair": not self.repair,
            "--no-verify": not self.verify,
            "--device": self.device != "cpu" and not self._asks_for_total,
            "--dtype": self.dtype != "float32",
        }
        if not self.has_rows and (flag := next(filter(need_rows.get, need_rows), None)):
            raise UsageError(f"{flag} needs --calib: without it, the layers are only copied")
        if self._asks_for_total and not self.verify:
            raise UsageError(
                "--no-verify leaves the total unmeasured, so it cannot go with --data, "
                "--max-total-kl or --min-total-cosine"
            )
        if self.max_kl is not None and not self.max_kl >= 0:
            raise UsageError(f"--max-kl must be at least 0, not {self.max_kl}")

    @property
    def has_rows(self) -> bool:
        """`--drop` cannot do without rows, so the model writes them if none are given."""
        return self.calib is not None or self.selection.drop is not None

    @property
    def _asks_for_total(self) -> bool:
        return self.data is not None or self.limits.named

    @property
    def measures_total(self) -> bool:
        """A cut by position runs a model only if it is given rows or a limit for the total."""
        return self._asks_for_total or (self.has_rows and self.verify)

    def require_apply(self, anatomy: Anatomy) -> None:
        name = anatomy.checkpoint.source.name
        if self.max_kl is not None and not _gives_kl(anatomy):
            raise UsageError(
                f"--max-kl is for models that predict a token or a class, and {name} does not"
            )
        if self.keep_vision and not anatomy.is_multimodal:
            raise UsageError(f"--keep-vision is for multimodal models, and {name} is not one")


def _gives_kl(anatomy: Anatomy) -> bool:
    from ckpt_run.measuring.fidelity import gives_scores  # a cut by position imports no numpy

    task = judged_task(anatomy)
    return task != "hidden" and not gives_scores(anatomy.config, task)
