"""int4 rounded so that its errors cancel on calibration rows, in place of plain rounding."""

from __future__ import annotations

from pathlib import Path
from typing import IO

from ckpt_run.resources import Needs
from ckpt_run.weights import Matrix
from coreml_export_llm.program.compression import Calibrated
from coreml_export_llm.program.export_plan import ExportPlan
from coreml_export_llm.source.tensors import ModuleWeight
from manifest_common import Row, ToolError
from manifest_common.artifacts.rows import Rows
from manifest_common.model.headers import TensorInfo

_PARTS = {"qdata": "U8", "scale": "F16", "zero_point": "U8"}


def to_calibrate(plan: ExportPlan) -> dict[str, ModuleWeight]:
    """The layers' matrices that export itself rounds to int4, by stored name."""
    return {
        f"{matrix.name}.weight": matrix
        for matrix, target in plan.formats.items()
        if target.kind == "int4" and not (target.exact or matrix.is_table)
    }


def needs_to_calibrate(plan: ExportPlan, rows: Rows) -> Needs:
    """The integers wait beside the bundle until it is written."""
    from ckpt_run.rounding.calibration import calibration_needs
    from ckpt_run.running.footprint import Footprint, RowSizes
    from ckpt_run.running.skeleton import Skeleton

    model = Footprint(Skeleton.of(plan.checkpoint, "causal"))
    return Needs(2 * plan.least_bytes) + calibration_needs(model, RowSizes.of(rows))


def calibrate(plan: ExportPlan, rows: Rows, spool: IO[bytes]) -> Calibrated:
    """The integers of those matrices. They wait in ``spool``, a named file, until written."""
    from ckpt_run.rounding.calibration import calibrate_int4

    wanted, most = to_calibrate(plan), plan.arch.max_positions
    cut = (row.unpadded().input_ids[:most] for row in rows)
    fitted = [Row(ids, [1] * len(ids)) for ids in cut]
    (group,) = {plan.formats[matrix].group for matrix in wanted.values()}
    if any(matrix.shape[1] % 2 for matrix in wanted.values()):
        raise ToolError("int4 with --calib needs matrices of even width; drop --calib")
    rounded = {}
    for key, parts in calibrate_int4(plan.checkpoint, fitted, wanted, group, task="causal"):
        stored = []
        for part, dtype in _PARTS.items():
            values = parts[part].numpy()
            stored.append(TensorInfo(key, dtype, values.shape, Path(spool.name), spool.tell()))
            spool.write(values.tobytes())
        data, scale, zero = stored
        rounded[wanted[key].name] = Matrix(key, wanted[key].shape, data, "int4", scale, zero)
    spool.flush()
    return rounded
