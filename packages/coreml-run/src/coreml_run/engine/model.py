"""The PyTorch backend: one function of a package, ready to predict."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, overload

import torch
from torch import Tensor

from ckpt_run.running.devices import require_device
from coreml_run.engine import batching, schedule
from coreml_run.engine.binding import check_supported
from coreml_run.engine.executor import Auditor, BoundBlock, Observer, Values, execute
from coreml_run.engine.features import check_inputs, present_output
from coreml_run.engine.planner import Planner, Pool
from coreml_run.engine.state import Buffer, State
from coreml_run.engine.tensors import Precision, conformer, from_array, shares_memory, to_array
from coreml_run.errors import RunError
from coreml_run.mlpackage.graph import Array, Op
from coreml_run.mlpackage.package import PackageLike, open_package
from manifest_common.errors import InputError, ToolError
from manifest_common.terminal.console import warn

_MAX_PLANS = 16
_SLAB_VALUES = 2**23


class Model:
    """Evaluates an ML Program with PyTorch, behind the calls of coremltools' `MLModel`.

    Each op computes in float32 and its result is rounded to the declared type.
    `precision="float32"` leaves out the rounding to float16. With `stream`, weights that would take
    over 768 MiB once decoded stay in the file, and every call decodes them again, a slab at a time.
    The models of one `pool` share that limit, and the weights that they have in common.
    """

    def __init__(
        self,
        package: PackageLike,
        function: str | None = None,
        *,
        device: str = "cpu",
        precision: Precision = "declared",
        stream: bool = False,
        pool: Pool | None = None,
    ) -> None:
        if precision not in ("declared", "float32"):
            raise InputError(f"precision is declared or float32, not {precision!r}")
        self.package = open_package(package)
        if len(self.package.parts) > 1:
            raise InputError(f"{self.package.name} is several packages; open it with `load`")
        self.function = self.package.function(function)
        self.device = torch.device(require_device(device))
        self.precision = precision
        check_supported(self.function, self.package.name)
        block = self.function.block
        self._names = {v.name for op in block.ops for v in op.outputs} | {*self.function.inputs}
        self._planner = Planner(
            self.function, block, self.device, precision, stream, pool, self.package.name
        )
        self.streams = bool(self._planner.streamed)
        self._heads: dict[str, tuple[str, BoundBlock, BoundBlock] | None] = {}
        self._shapes_unchecked = True
        self._can_batch = not self.function.states
        self._plans: dict[tuple[frozenset[str] | None, frozenset[str], bool], BoundBlock] = {}

    def make_state(self) -> State:
        """A fresh state, all zeros."""
        return State(self.function, self.device, self.precision)

    @overload
    def predict(self, data: Mapping[str, Any], state: State | None = None) -> dict[str, Any]: ...
    @overload
    def predict(self, data: list[Mapping[str, Any]]) -> list[dict[str, Any]]: ...
    def predict(self, data: Any, state: State | None = None) -> Any:
        """Outputs by name: arrays, images or a classifier's results. A list is a batch."""
        if isinstance(data, list):
            if state is not None:
                raise InputError("a state serves one prediction at a time, not a batch")
            return list(self.predict_each(data))
        return self.predict_with(data, state)

    def predict_with(
        self, data: Mapping[str, Any], state: State | None = None, **hooks: Any
    ) -> dict[str, Any]:
        """`predict`, with the `observe`, `watch` and `audit` arguments of `run`."""
        with torch.inference_mode():
            return self._presented(self.run(data, state, **hooks))

    def predict_each(self, calls: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
        """`predict` without a state for each call, lazily. Several share a pass where they can."""
        return map(self._presented, self.run_each(calls))

    def run_each(
        self, calls: Iterable[Mapping[str, Any]], outputs: Collection[str] | None = None
    ) -> Iterator[Values]:
        """`predict_each`, with the tensors and the `outputs` of `run`."""
        for window in batching.windows(calls, self.function, self._planner.constants):
            if self._can_batch and len(window) > 1:
                try:
                    results = self._run_together(window, outputs)
                except (ToolError, RuntimeError, ValueError):
                    self._can_batch = False  # and if a call is at fault, it fails below in its turn
                else:
                    yield from results
                    continue
            for call in window:
                with torch.inference_mode():
                    result = self.run(call, outputs=outputs)
                yield result

    @torch.inference_mode()
    def _run_together(
        self, calls: list[Mapping[str, Any]], outputs: Collection[str] | None
    ) -> list[Values]:
        inputs = [self._inputs(call, None, None) for call in calls]
        plan, names = self._plan(outputs, frozenset()), outputs or self.function.outputs
        observe = self._check_shape if self._shapes_unchecked and outputs is None else None
        results = batching.run_together(plan, self.function, inputs, names, observe)
        if observe:
            self._shapes_unchecked = False
        return results

    def _presented(self, results: Values) -> dict[str, Any]:
        return {
            name: present_output(
                self.function.outputs[name], to_array(value) if isinstance(value, Tensor) else value
            )
            for name, value in results.items()
        }

    def run(
        self,
        data: Mapping[str, Any],
        state: State | None = None,
        *,
        outputs: Collection[str] | None = None,
        observe: Observer | None = None,
        watch: Collection[str] | None = None,
        audit: Auditor | None = None,
    ) -> dict[str, Any]:
        """Like `predict`, but gives tensors and leaves autograd as the caller set it.

        `outputs` names any values to return, and only the ops behind them run.
        `observe(op, name, value)` sees each input and computed tensor, or those named in `watch`
        (constants too), and may return a replacement. It must not change `value`, and has to
        clone one that it keeps, since a view of a state is overwritten later.
        `audit` sees each result before and after its rounding.
        """
        watched = None if watch is None else frozenset(watch)
        plan = self._plan(outputs, watched if observe else frozenset(), audited=bool(audit))
        if self._shapes_unchecked and observe is None and outputs is None:
            observe, watched = self._check_shape, None
        buffers = self._buffers(state)
        values: Values = self._inputs(data, observe, watched) | buffers
        execute(plan, values, observe, watched, audit)
        if observe == self._check_shape:
            self._shapes_unchecked = False

        results = {name: values[name] for name in outputs or self.function.outputs}
        for name, value in results.items():
            # A caller may write to a result, so it shares no memory with a state or a weight.
            if self._planner.holds(value) or any(
                shares_memory(value, buffer.tensor) for buffer in buffers.values()
            ):
                results[name] = value.clone()
        return results

    def predict_slabs(
        self, data: Mapping[str, Any], state: State | None, output: str, positions: slice
    ) -> Iterator[Array] | None:
        """Some rows of the first [positions, width] matrix in an output.

        The graph runs at once up to its last product, and that runs for each slab of rows that is
        asked for. None, with nothing run, if the output is not made in such a way.
        """
        if output not in self._heads:
            self._heads[output] = self._split(output)
        if (split := self._heads[output]) is None:
            return None
        name, body, head = split
        with torch.inference_mode():
            values: Values = self._inputs(data, None, None) | self._buffers(state)
            execute(body, values, self._check_shape if self._shapes_unchecked else None)
            self._shapes_unchecked = False
            hidden = values[name]
            if not isinstance(hidden, Tensor) or hidden.dim() < 3 or len(hidden) == 0:
                raise RunError(
                    f"{self.package.name} gives {name!r} in another shape than it declares"
                )
            hidden = hidden.flatten(0, -3)[0, positions].clone()

        def slab(rows: Tensor) -> Array:
            values = {name: rows}
            with torch.inference_mode():
                execute(head, values)
            return to_array(values[output])

        shape = self.function.types[output].shape
        width = (shape[-1] or 1) if shape else 1
        slabs = max(math.ceil(len(hidden) * width / _SLAB_VALUES), 1)
        return map(slab, hidden.tensor_split(slabs))

    def _split(self, output: str) -> tuple[str, BoundBlock, BoundBlock] | None:
        """The head's input, the plan up to it, and the plan from there on."""
        head = schedule.head_ops(self.function, output, self._planner.constants)
        if not head:
            return None
        name = str(head[0].input("x"))
        if len(self.function.types[name].shape) < 3:
            return None
        body = schedule.needed_ops(self.function.block, [name], all_writes=True)
        return name, self._planner.plan([name], ops=body), self._planner.plan([output], ops=head)

    def constant(self, name: str) -> Any:
        """The decompressed value of a `const` or `constexpr` op. Do not write to it."""
        if name not in self._planner.constants:
            raise InputError(f"{self.package.name} has no constant {name!r}")
        return self._planner.constant(name)

    def _check_shape(self, op: Op | None, name: str, value: Tensor) -> None:
        """Warn of the first result that contradicts the package, as a faulty edit leaves it."""
        declared = [self.function.types[name].shape]
        feature = self.function.outputs.get(name)
        if feature and feature.kind == "array" and not (feature.ranges or feature.shapes):
            declared.append(feature.shape)
        for shape in filter(None, declared):
            actual = tuple(value.shape) or (1,)
            fits = len(shape) == len(actual) and all(
                n in (None, size) for n, size in zip(shape, actual, strict=True)
            )
            if self._shapes_unchecked and not fits:
                self._shapes_unchecked = False
                warn(
                    f"{self.package.name} declares {name!r} as {list(shape)}, but it is "
                    f"{list(actual)}; Core ML may refuse the package"
                )

    def _inputs(
        self, data: Mapping[str, Any], observe: Observer | None, watched: frozenset[str] | None
    ) -> Values:
        values = {}
        for name, array in check_inputs(self.function, data).items():
            declared = self.function.types[name]
            tensor = from_array(array, declared.dtype, self.device)
            if conform := conformer(declared, self.precision):
                tensor = conform(tensor)
            if observe and (watched is None or name in watched):
                replacement = observe(None, name, tensor)
                tensor = tensor if replacement is None else replacement
            values[name] = tensor
        return values

    def _plan(
        self, outputs: Collection[str] | None, watched: frozenset[str] | None, audited: bool = False
    ) -> BoundBlock:
        """`watched` is None if every computed value is."""
        sees_all, watched = watched is None or audited, watched or frozenset()
        wanted = frozenset(outputs) if outputs else None
        if unknown := sorted(watched.union(outputs or ()) - self._names):
            raise InputError(f"{self.package.name} has no value named {unknown[0]!r}")
        exposed = frozenset(name for name in watched if name in self._planner.constants)
        shortcuts = not (sees_all or exposed or watched & self._planner.shortcuts.skipped)
        key = wanted, exposed, shortcuts
        if key not in self._plans:
            if len(self._plans) == _MAX_PLANS:
                del self._plans[next(iter(self._plans))]
            self._plans[key] = self._planner.plan(wanted, exposed, shortcuts=shortcuts)
        return self._plans[key]

    def _buffers(self, state: State | None) -> dict[str, Buffer]:
        buffers = {}
        for name, feature in self.function.states.items():
            if state is None:
                raise InputError(f"{self.package.name} is stateful: pass state=model.make_state()")
            buffer = state.buffers.get(name)
            if buffer is None or buffer.tensor.shape != feature.shape:
                raise InputError(
                    f"the state was made for another model: it lacks {name!r} "
                    f"of shape {list(feature.shape)}"
                )
            buffers[name] = buffer
        return buffers
