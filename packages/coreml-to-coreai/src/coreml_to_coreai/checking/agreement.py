"""Running the cases on both sides, and judging the difference."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import coreml_run
from ckpt_run.measuring.differences import OutputDifference
from ckpt_run.measuring.fidelity import limit_checks
from coreml_run.mlpackage.graph import Array
from coreml_run.mlpackage.package import Package
from coreml_to_coreai import child, options
from coreml_to_coreai.checking.cases import Case
from coreml_to_coreai.planning.calls import Arrays
from coreml_to_coreai.planning.rounding import rounds_activations, unrounded
from coreml_to_coreai.planning.source import is_language_model
from manifest_common import Check, ToolError, UsageError

_STEP_ALLOWANCE = 4  # a mean over so few tokens is noisy

Figures = dict[str, float]


def check_asset(
    package: Package, asset: Path, cases: Sequence[Case], asked: options.Convert
) -> tuple[dict[str, Any], list[Check]]:
    """The manifest's `fidelity`, and its checks."""
    outputs, checks = _compare(package, asset, cases, asked)
    if rounds_activations(package):
        # Its limits are so wide that a wrong op could pass. Without the rounding, none does.
        with tempfile.TemporaryDirectory(dir=asset.parent) as folder:
            twin, doing = Path(folder, asset.name), "writing the asset without its rounding"
            child.call(
                "writing:write_unrounded", package.path, twin, doing=doing, scratch=twin.parent
            )
            _, strict = _compare(unrounded(package), twin, cases, asked)
        checks += [replace(check, name=f"unrounded_{check.name}") for check in strict]
    return {check.name: check.value for check in checks} | {"outputs": outputs}, checks


def _compare(
    package: Package, asset: Path, cases: Sequence[Case], asked: options.Convert
) -> tuple[dict[str, Figures], list[Check]]:
    found = child.call(
        "running:run_widened",
        asset,
        [case.asset for case in cases],
        doing="running the asset",
        scratch=asset.parent,
    )
    outputs: dict[str, OutputDifference] = {}
    steps = OutputDifference("logits")
    for case, actual in zip(cases, found, strict=True):
        pairs = zip(_expected(package, case), actual, strict=True)
        for index, (theirs, ours) in enumerate(pairs):
            for name in theirs:
                a, b = _judged(package, case, name, theirs[name], ours[name])
                outputs.setdefault(name, OutputDifference(name)).add(a, b)
                if index and is_language_model(package):
                    steps.add(a, b)

    each = {name: difference.as_dict() for name, difference in outputs.items()}
    max_kl, min_cosine = _limits(package, asked)
    if is_language_model(package):
        checks = limit_checks(list(each.values()), {"kl": max_kl})
        # A fault in decoding would hide in the mean over a prefill.
        checks.append(Check.at_most("kl_steps", steps.as_dict()["kl"], _STEP_ALLOWANCE * max_kl))
    else:
        checks = _checks(list(each.values()), max_kl, min_cosine)
    return each, checks


def _expected(package: Package, case: Case) -> Iterator[Arrays]:
    model = coreml_run.load(package, case.asset.function, stream=True, every_token=True)
    state = model.make_state()
    return (model.predict(inputs, state) for inputs in case.source)


def _judged(
    package: Package, case: Case, name: str, theirs: Array, ours: Array
) -> tuple[Array, Array]:
    """An output of both sides, without the positions of padding."""
    if ours.ndim == 0:  # Core ML has no scalars
        ours = ours.reshape(1)
    if theirs.shape != ours.shape:
        raise ToolError(
            f"the asset gives {name!r} the shape {list(ours.shape)}, and its source "
            f"{list(theirs.shape)}, so the translation is wrong"
        )
    if case.tokens is not None:
        layout = coreml_run.token_layout(package, case.asset.function)
        call = layout.call([0] * case.tokens)
        theirs, ours = (layout.trim(name, value, call)[0] for value in (theirs, ours))
    if np.isnan(theirs).any():
        raise ToolError(
            f"{package.name} itself gives NaN in {name!r} on the inputs of the check; "
            "give inputs that suit it with --data"
        )
    return theirs, ours


def _limits(package: Package, asked: options.Convert) -> tuple[float, float]:
    kl, cosine = options.MAX_KL, options.MIN_COSINE
    if rounds_activations(package):
        kl, cosine = options.MAX_KL_W8A8, options.MIN_COSINE_W8A8
    return (
        kl if asked.max_kl is None else asked.max_kl,
        cosine if asked.min_cosine is None else asked.min_cosine,
    )


def _checks(outputs: list[Figures], max_kl: float, min_cosine: float) -> list[Check]:
    """Logits are judged by KL, and other values by cosine. All are also judged by their error,
    since a cosine sees no scale, and a KL little of a score that is far from doubt.

    The error may be twice that of vectors of one length at the least cosine.
    """
    judged = []
    for figures in outputs:
        if "kl" in figures:  # A logit may be near 0, so a small error passes whatever its share.
            error = min(figures["relative_error"], figures["max_error"])
            judged.append({"kl": figures["kl"], "relative_error": error})
        else:
            judged.append(figures)
    most_error = 2 * math.sqrt(2 - 2 * min_cosine)
    return limit_checks(judged, {"kl": max_kl, "cosine": min_cosine, "relative_error": most_error})


def require_limits_apply(package: Package, asked: options.Convert) -> None:
    outputs = (name for each in package.functions for name in package.function(each).outputs)
    if asked.max_kl is not None and not any("logits" in name.lower() for name in outputs):
        raise UsageError("--max-kl applies to no output of this package; use --min-cosine")
    if asked.min_cosine is not None and is_language_model(package):
        raise UsageError("--min-cosine applies to no output of this package; use --max-kl")
