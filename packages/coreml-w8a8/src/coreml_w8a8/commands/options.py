"""Refuse an option that would have no effect on this run."""

import math
from collections.abc import Mapping

from ckpt_run.limits import TotalLimits
from coreml_w8a8.policy import Policy
from manifest_common import UsageError


def refuse_idle(given: Mapping[str, object], cause: str) -> None:
    """`given` has each flag's value, or None if it is not set."""
    if idle := [flag for flag, value in given.items() if value is not None]:
        raise UsageError(f"{idle[0]} has no effect with {cause}; leave one of them out")


def total_flags(limits: TotalLimits) -> dict[str, float | None]:
    """The limits on the total that are set to a number."""
    flags = {"--max-total-kl": limits.kl, "--min-total-cosine": limits.cosine}
    return {f: limit for f, limit in flags.items() if limit is not None and math.isfinite(limit)}


def require_effect(policy: Policy, calib: object, evaluation: object, verify: bool) -> None:
    """For `quantize`. A field of the policy counts as set if it differs from its default."""

    def flags(*fields: str) -> dict[str, object]:
        changed = [name for name in fields if getattr(policy, name) != getattr(Policy, name)]
        return {f"--{name.replace('_', '-')}": True for name in changed}

    recipe, judging = f"--recipe {policy.recipe}", flags("max_kl", "min_cosine", "metric")
    if not verify:
        refuse_idle({"--eval": evaluation}, "--no-verify")
    if policy.recipe == "smooth":  # its search has a use for all the others
        return
    refuse_idle(flags("rotation", "output_pairs"), recipe)
    if not verify:
        refuse_idle(judging | flags("seed"), f"{recipe} and --no-verify")
    if evaluation is not None:
        refuse_idle(flags("seed"), f"{recipe} and --eval")
    if policy.recipe != "weights-only":
        return
    refuse_idle(flags("activations", "seed"), recipe)
    if evaluation is not None or not verify:
        refuse_idle({"--calib": calib}, f"{recipe} and {'--eval' if verify else '--no-verify'}")
    elif calib is None and judging:
        raise UsageError(f"{next(iter(judging))} needs data to judge the result on; give --eval")
