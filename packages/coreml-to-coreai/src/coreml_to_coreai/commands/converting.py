"""`convert`: translate, check, carry the total over, publish."""

from collections.abc import Sequence
from pathlib import Path

from ckpt_run.asking.flags import takes
from ckpt_run.resources import LIBRARY_BYTES, Needs
from ckpt_run.step import Step
from coreml_run.mlpackage.package import Package, open_package
from coreml_run.publishing.bundles import carry_licences, write_bundle
from coreml_run.publishing.card import write_card
from coreml_to_coreai import child
from coreml_to_coreai.bundle import contents
from coreml_to_coreai.bundle.tokenizer import tokenizer_files
from coreml_to_coreai.bundle.usage import pipeline_of, usage
from coreml_to_coreai.checking.agreement import check_asset, require_limits_apply
from coreml_to_coreai.checking.cases import Case, plan_cases
from coreml_to_coreai.options import Convert
from coreml_to_coreai.planning.source import require_convertible
from manifest_common import Manifest, UsageError
from manifest_common.artifacts.inputs import resolve_path
from manifest_common.disk.hashing import folder_bytes
from manifest_common.terminal import console


@takes(Convert)
def convert(asked: Convert) -> Manifest:
    """Write a Core ML bundle or package as a Core AI bundle in the folder `output`, and run it.

    Raises `ToolError` for bad input or an op without a translation, and `CheckFailed` if the asset
    does not agree with its source, or if the source's total is past its limit.
    """
    if (suffix := Path(asked.output).suffix) in (contents.SUFFIX, ".aimodelc", ".mlpackage"):
        raise UsageError(f"-o names the folder around the asset; drop the {suffix}")
    child.require_core_ai()
    source = resolve_path(asked.source)
    package = open_package(source)
    require_convertible(package)
    require_limits_apply(package, asked)
    tokenizer = tokenizer_files(package)
    cases, data = plan_cases(package, asked.data) if asked.verify else ([], None)
    reads = [data.path] if data else []

    with Step(
        asked, source, reads=reads, kind=contents.KIND, folder=contents.is_own_folder
    ) as step:
        package_bytes = _package_bytes(package)
        _needs(package_bytes, asked.verify).require(step.path, "pass --no-verify")
        if asked.verify:
            step.carry_total()  # before the work, since it may refuse
        else:
            step.results["total"] = {"skipped": "--no-verify was given"}
        name = contents.name_of(package)
        asset = step.staging / f"{name}{contents.SUFFIX}"
        child.call(
            "writing:write_asset", source, asset, doing="writing the asset", scratch=step.staging
        )
        step.results |= {
            "asset": asset.name,
            "asset_bytes": folder_bytes(asset),
            "package_bytes": package_bytes,
            "minimum_os": contents.MINIMUM_OS,
        }
        step.libraries |= {"coreai-core", "coreml-run"}
        step.other_inputs += [data] if data else []
        if asked.verify:
            _check(step, package, asset, cases, asked)
        _write_around(step, package, asset, tokenizer)
        return step.finish(
            {"max_kl": asked.max_kl, "min_cosine": asked.min_cosine, "verify": asked.verify}
        )


def _package_bytes(package: Package) -> int:
    assert package.path is not None
    if package.path.is_dir():
        return folder_bytes(package.path)
    weights = package.weights_dir  # of a bare .mlmodel
    return package.path.stat().st_size + (folder_bytes(weights) if weights else 0)


def _needs(package_bytes: int, verify: bool) -> Needs:
    """Saving reads the asset back. The check makes up to two copies, and compiles one."""
    if not verify:
        return Needs(round(1.1 * package_bytes), 0, LIBRARY_BYTES + 2 * package_bytes)
    return Needs(6 * package_bytes, 0, LIBRARY_BYTES + 4 * package_bytes)


def _check(
    step: Step, package: Package, asset: Path, cases: Sequence[Case], asked: Convert
) -> None:
    console.note("Running the asset on Apple's CPU runtime.")
    step.results["fidelity"], checks = check_asset(package, asset, cases, asked)
    step.libraries.add("torch")
    if all(check.passed for check in checks):
        step.checks[:0] = checks
    else:
        step.checks = checks
        step.results["total"] = {"skipped": "the asset does not agree with its source"}


def _write_around(step: Step, package: Package, asset: Path, tokenizer: dict[str, bytes]) -> None:
    folder = step.staging
    write_bundle(folder, contents.bundle_metadata(package), tokenizer)
    if package.bundle:
        carry_licences(package.bundle, folder)
    write_card(
        folder,
        step.draft(),
        source=None,
        title=asset.stem,
        pipeline=pipeline_of(package),
        usage=usage(package, asset.name),
        model_id=package.bundle.metadata.get("model_id") if package.bundle else None,
        library="coreai",
    )
