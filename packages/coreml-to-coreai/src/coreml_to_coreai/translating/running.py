"""Calling a saved asset on Apple's runtime."""

import asyncio
import tempfile
from collections.abc import Sequence
from pathlib import Path

import coreai.authoring as ai
import numpy as np
from coreai.runtime import NDArray

from coreml_to_coreai.planning.calls import Arrays, Calls
from coreml_to_coreai.translating.apple import widen_products


def run_widened(path: Path, runs: Sequence[Calls]) -> list[list[Arrays]]:
    """On a copy of the saved program whose products sum in float32, as coreml-run's do.

    The CPU runtime sums float16 products in float16, so that 4,096 ones make 2,048, and it takes
    200 times as long over them.
    """
    with tempfile.TemporaryDirectory() as folder:
        program, copy = ai.AIModelAsset.load(path).program, Path(folder, "widened.aimodel")
        widen_products(program)
        program.save_asset(copy)
        del program
        return run_asset(copy, runs)


def run_asset(path: Path, runs: Sequence[Calls]) -> list[list[Arrays]]:
    """The outputs of each call of each run."""
    return asyncio.run(_run(path, runs))


async def _run(path: Path, runs: Sequence[Calls]) -> list[list[Arrays]]:
    results = []
    async with ai.AIModelAsset.load(path).executable() as model:
        functions = {name: model.load_function(name) for name in {run.function for run in runs}}
        for run in runs:
            state = {name: NDArray(np.zeros(*spec)) for name, spec in run.states.items()}
            outputs = []
            for call in run.inputs:
                inputs = {name: NDArray(np.array(array, order="C")) for name, array in call.items()}
                found = await functions[run.function](inputs, state)
                outputs.append({name: value.numpy().copy() for name, value in found.items()})
            results.append(outputs)
    return results
