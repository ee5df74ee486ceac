"""The options of `prune`. One that could have no effect is refused."""

from dataclasses import dataclass

from ckpt_prune.cuts.selection import Selection
from ckpt_prune.structure.anatomy import Anatomy
from ckpt_run.limits import TotalLimits
from manifest_common.disk.files import StrPath
from manifest_common.errors import UsageError


@dataclass(frozen=True)
class Options:
    selection: Selection
    calib: StrPath | None
    repair: bool
    keep_vision: bool
    shard_bytes: int
    device: str
    dtype: str
    data: StrPath | None
    max_kl: float | None
    limits: TotalLimits
    verify: bool

    def __post_init__(self) -> None:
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
        if self.max_kl is not None and not anatomy.is_generative:
            raise UsageError(
                f"--max-kl is for models that predict the next token, and {name} does not"
            )
        if self.keep_vision and not anatomy.is_multimodal:
            raise UsageError(f"--keep-vision is for multimodal models, and {name} is not one")
