"""`export --dry-run`: the sizes and memory of an export, with no matrix read."""

from __future__ import annotations

from dataclasses import dataclass

from ckpt_run.device_memory import DeviceMemory
from coreml_export_llm.network.batched import STATE
from coreml_export_llm.network.rescaling import unscaled
from coreml_export_llm.options import ExportOptions
from coreml_export_llm.program import memory
from coreml_export_llm.program.building import build_program
from coreml_export_llm.program.export_plan import make_plan, require_usable
from manifest_common import read_rows
from manifest_common.artifacts.inputs import one_stdin
from manifest_common.disk.files import StrPath
from manifest_common.model.source import locate_model


@dataclass(frozen=True)
class Estimate:
    """What ``--dry-run`` prints. Sizes are bytes."""

    architecture: str
    interface: str
    context: int
    max_query_length: int
    minimum_os: str
    parameters: int
    matrices: dict[str, int]
    package_bytes: int
    kv_cache_bytes: int
    recurrent_state_bytes: int
    export_memory_bytes: int
    verification_memory_bytes: int
    chunks: int | None
    bundle_bytes: int
    disk_bytes: int
    temporary_bytes: int
    device_memory_bytes: int
    device_memory: DeviceMemory


def estimate(
    model: StrPath,
    options: ExportOptions | None = None,
    *,
    revision: str | None = None,
    data: StrPath | None = None,
) -> Estimate:
    """The sizes and memory of an export, without writing anything."""
    options = options or ExportOptions()
    one_stdin(model, data)
    require_usable(options, data)
    rows = None if data is None else read_rows(data, "evaluation")
    plan = make_plan(locate_model(model, revision), options)
    program = build_program(plan, unscaled(plan.arch), {})
    plan.require_within(program, options.byte_limit)
    signature = plan.signature
    checked = plan.rows_to_check(options.verify_tokens, rows) if options.verify else []
    needs = plan.needs(plan.bundle_bytes(program), options, checked, rows)
    on_device = plan.on_device(program)
    return Estimate(
        architecture=plan.arch.model_type,
        interface=signature.interface,
        context=signature.context,
        max_query_length=signature.max_query,
        minimum_os=f"iOS{plan.opset}",
        parameters=plan.parameters,
        matrices=plan.matrix_formats,
        package_bytes=program.size,
        kv_cache_bytes=signature.state_bytes("keyCache", "valueCache", STATE),
        recurrent_state_bytes=signature.state_bytes("convState", "recurrentState"),
        export_memory_bytes=memory.to_export(plan.arch, signature),
        verification_memory_bytes=plan.verification_memory(checked, rows) if checked else 0,
        chunks=program.chunks,
        bundle_bytes=plan.bundle_bytes(program),
        disk_bytes=needs.disk_bytes,
        temporary_bytes=needs.temporary_bytes,
        device_memory_bytes=on_device.total_bytes,
        device_memory=on_device,
    )
