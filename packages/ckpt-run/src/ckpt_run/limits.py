"""The limits on the total: the loss of a step's output against the original model."""

import math
from dataclasses import dataclass

from manifest_common import Check, UsageError

MAX_KL, MIN_COSINE = 0.5, 0.95
_FEW_CALLS = 6

Limit = float | str | None


@dataclass(frozen=True)
class TotalLimits:
    """None stands for the default, and an infinity for no limit."""

    kl: float | None = None
    cosine: float | None = None

    @classmethod
    def parse(cls, max_total_kl: Limit = None, min_total_cosine: Limit = None) -> "TotalLimits":
        return cls(
            _parse("--max-total-kl", max_total_kl, math.inf, (0, math.inf)),
            _parse("--min-total-cosine", min_total_cosine, -math.inf, (-math.inf, 1)),
        )

    @property
    def named(self) -> bool:
        """Whether the user relies on a limit of their own."""
        return any(limit is not None and math.isfinite(limit) for limit in (self.kl, self.cosine))

    @property
    def lifted(self) -> bool:
        """Whether the user does without a limit."""
        return not self.named and (self.kl, self.cosine) != (None, None)

    def require_kind(self, logits: bool) -> None:
        """Refuse a limit on the figure that this model does not give."""
        other = self.cosine if logits else self.kl
        if other is not None and math.isfinite(other):
            flags = ("--max-total-kl", "--min-total-cosine")
            raise UsageError(
                f"{flags[logits]} does not apply to this model; use {flags[not logits]}"
            )

    def checks(self, kl: float | None, cosine: float | None) -> list[Check]:
        if kl is not None:
            check = Check.at_most("total_kl", kl, MAX_KL if self.kl is None else self.kl)
        else:
            least = MIN_COSINE if self.cosine is None else self.cosine
            check = Check.at_least("total_cosine", math.nan if cosine is None else cosine, least)
        return [check] if math.isfinite(check.limit or 0) else []


def call_checks(made: int, kept: int) -> list[Check]:
    """A third of the original's calls may be lost. Of a few, that could be chance, so half may."""
    if made == 0:
        return []
    may_lose = made // 3 if made >= _FEW_CALLS else max(made // 2, 1)
    return [Check.at_least("total_calls", kept, made - may_lose)]


def entity_checks(made: int, changed: int) -> list[Check]:
    """A tenth of the original's entities may change, and two always may."""
    return [Check.at_most("total_entities_changed", changed, max(made // 10, 2))]


def _parse(flag: str, given: Limit, lifted: float, bounds: tuple[float, float]) -> float | None:
    if given is None:
        return None
    try:
        value = lifted if str(given).lower() == "none" else float(given)
    except ValueError:
        value = math.nan
    if not bounds[0] <= value <= bounds[1]:
        allowed = "at least 0" if bounds[0] == 0 else "at most 1"
        raise UsageError(f"{flag} must be a number of {allowed}, or `none`, not {given!r}")
    return value
