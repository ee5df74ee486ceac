"""int4 rounded so that its errors cancel on calibration rows, in place of plain rounding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ckpt_run.resources import Needs
from ckpt_run.sampling.own_rows import OwnRows, plan_for_step
from ckpt_run.step import Step
from ckpt_run.weights import Matrix
from coreml_export_llm.program.compression import Calibrated
from coreml_export_llm.program.export_plan import ExportPlan
from coreml_export_llm.source.tensors import ModuleWeight
from manifest_common import Row, ToolError, UsageError
from manifest_common.artifacts.rows import Rows
from manifest_common.model.headers import TensorInfo

_PARTS = {"qdata": "U8", "scale": "F16", "zero_point": "U8"}


@dataclass(frozen=True)
class Calibration:
    """`wanted` are the layers' matrices that export itself rounds to int4, by stored name."""

    plan: ExportPlan
    wanted: dict[str, ModuleWeight]
    given: Sequence[Row]
    own: OwnRows | None

    def needs(self) -> Needs:
        """The integers wait beside the bundle until it is written."""
        from ckpt_run.rounding.calibration import calibration_needs
        from ckpt_run.running.footprint import Footprint, RowSizes
        from ckpt_run.running.skeleton import Skeleton

        model = Footprint(Skeleton.of(self.plan.checkpoint, "causal"))
        rows, sampling = RowSizes.of(self.given), Needs()
        if self.own:
            rows, sampling = rows + self.own.sizes, self.own.needs("cpu")
        return sampling.then(Needs(2 * self.plan.least_bytes) + calibration_needs(model, rows))

    def run(self, step: Step, spool: IO[bytes]) -> Calibrated:
        """The integers of those matrices. They wait in ``spool``, a named file, until written."""
        from ckpt_run.rounding.calibration import calibrate_int4

        plan, wanted = self.plan, self.wanted
        own = self.own.write_for(step, "cpu") if self.own else ()
        cut = (row.unpadded().input_ids[: plan.arch.max_positions] for row in (*own, *self.given))
        fitted = [Row(ids, [1] * len(ids)) for ids in cut]
        (group,) = {plan.formats[matrix].group for matrix in wanted.values()}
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


def plan_calibration(
    plan: ExportPlan, calib: Rows | None, samples: int | None
) -> Calibration | None:
    """None if no rows were asked for, or if there is nothing to round on them."""
    wanted = {
        f"{matrix.name}.weight": matrix
        for matrix, target in plan.formats.items()
        if target.kind == "int4" and not (target.exact or matrix.is_table)
    }
    if samples and not wanted:
        raise UsageError("--samples has no effect, since export rounds no layer to int4")
    if not (wanted and (calib or samples)):
        return None
    if any(matrix.shape[1] % 2 for matrix in wanted.values()):
        raise ToolError("calibrated int4 needs matrices of even width; drop --calib and --samples")
    own = plan_for_step(lambda: plan.checkpoint, samples, bool(calib))
    return Calibration(plan, wanted, calib or (), own)
