"""Run a package on samples, and name the op where it stops giving finite numbers."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from coreml_run import Model, Precision
from coreml_run.mlpackage.graph import Op
from coreml_run.mlpackage.package import Package
from coreml_run.mlpackage.positions import for_every_token
from coreml_w8a8.measuring.calibration import ModelCall, Sample
from coreml_w8a8.measuring.targets import Target
from manifest_common import ToolError


class Runner:
    def __init__(
        self,
        package: Package,
        targets: Sequence[Target],
        function: str | None = None,
        device: str = "cpu",
        precision: Precision = "declared",
    ) -> None:
        self.model = Model(for_every_token(package), function, device=device, precision=precision)
        self.targets = targets

    def run(
        self, sample: Sample, outputs: Collection[str], **hooks: Any
    ) -> Iterator[tuple[ModelCall, dict[str, Tensor]]]:
        """Each step with the named values. Only the ops behind those run, where that is safe."""
        state = self.model.make_state()
        for step in sample.steps:
            # A later step reads the whole state, so an earlier one must run to the end.
            whole = () if step is sample.steps[-1] else self.model.function.outputs
            try:
                values = self.model.run(step.inputs, state, outputs=[*outputs, *whole], **hooks)
            except ToolError as error:
                raise ToolError(f"{sample.name}: {error}") from error
            yield step, values

    @torch.inference_mode()
    def outputs(self, sample: Sample) -> list[Tensor]:
        """[N, D] for each target."""
        steps = [
            [target.vectors(values[target.tensor].cpu(), step.real) for target in self.targets]
            for step, values in self.run(sample, [target.tensor for target in self.targets])
        ]
        return [torch.cat(parts) if parts[1:] else parts[0] for parts in zip(*steps, strict=True)]

    def each_outputs(self, samples: Iterable[Sample]) -> Iterator[list[Tensor]]:
        """`outputs` of each sample, lazily. Several share a pass if the model has no state."""
        if self.model.function.states:
            yield from map(self.outputs, samples)
            return
        waiting: deque[Sample] = deque()  # `tee` would hold dozens of them

        def calls() -> Iterator[Mapping[str, Any]]:
            for sample in samples:
                waiting.append(sample)
                yield sample.steps[0].inputs

        try:
            for values in self.model.run_each(calls(), [target.tensor for target in self.targets]):
                real = waiting[0].steps[0].real
                found = [t.vectors(values[t.tensor].cpu(), real) for t in self.targets]
                waiting.popleft()
                yield found
        except ToolError as error:
            if not waiting:
                raise
            raise ToolError(f"{waiting[0].name}: {error}") from error

    def finite_outputs(self, sample: Sample) -> list[Tensor]:
        return self.require_finite(sample, self.outputs(sample))

    def require_finite(self, sample: Sample, results: list[Tensor]) -> list[Tensor]:
        for target, result in zip(self.targets, results, strict=True):
            # Among logits, -infinity only rules a class out.
            lowest = result.amax(1) if target.metric == "kl" else result
            if not (result.amax().isfinite() and lowest.amin().isfinite()):
                self.blame(sample, target.tensor)
        return results

    @torch.inference_mode()
    def blame(self, sample: Sample, tensor: str) -> NoReturn:
        """Follow NaN or infinity in `tensor` back to the op that first made it."""
        broken: dict[str, str] = {}

        def observe(op: Op | None, name: str, value: Tensor) -> None:
            if name not in broken and value.is_floating_point() and not value.isfinite().all():
                found = (("NaN", value.isnan()), ("infinity", value.isposinf()))
                broken[name] = next((kind for kind, where in found if where.any()), "-infinity")

        list(self.run(sample, [tensor], observe=observe))
        function = self.model.function
        while (op := function.producers.get(tensor)) is not None:
            causes = [name for name in op.reads() if name in broken]
            # -infinity is how masks are written, so it counts only where nothing else is wrong.
            serious = [name for name in causes if broken[name] != "-infinity"]
            attends = op.type in ("softmax", "scaled_dot_product_attention")
            if not (causes := serious or ([] if attends else causes)):
                break
            tensor = causes[0]
        where = f"{op.type} {op.name!r}" if op else f"input {tensor!r}"
        raise ToolError(
            f"{self.model.package.name} itself yields {broken.get(tensor, 'NaN or infinity')} at "
            f"{where} on {sample.name}; check the data's scale, or keep that op in float32 when "
            "converting"
        )
