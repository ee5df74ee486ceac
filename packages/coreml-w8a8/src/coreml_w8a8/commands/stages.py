"""Calibrate, tune and write a planned package, then judge what was written."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from ckpt_run.measuring.differences import OutputLosses
from coreml_run import open_package
from coreml_run.mlpackage.package import Package
from coreml_w8a8.measuring.calibration import Part, Sample, token_sample
from coreml_w8a8.measuring.execution import Runner
from coreml_w8a8.measuring.targets import Target, with_spreads
from coreml_w8a8.planning.placement import is_convolutional
from coreml_w8a8.planning.run_plan import QuantizationPlan
from coreml_w8a8.search.concessions import (
    Concession,
    Selection,
    count_bargains,
    rank_concessions,
    select,
)
from coreml_w8a8.search.recipes import allowed_loss, plain_choices, searched_choices, shuffled
from coreml_w8a8.search.smoothing import (
    Choice,
    follow_folds,
    layer_means,
    layer_moments,
    still_smoothed,
)
from coreml_w8a8.search.tuning import Tuned, tune, with_margin
from coreml_w8a8.writing.rewriting import Edits, write_package
from manifest_common.terminal import console

SCHEME_KEY = "corefit.w8a8"
_TRIAL_SAMPLES = 96
_TRIAL_VECTORS = 1536
_TRIAL_ELEMENTS = 2**27  # Reference outputs are kept, so this bounds their memory.
# A state can be right in prefill and wrong in decoding, so the first few rows end token by token.
_DECODED_ROWS, _DECODED_TOKENS = 4, 3


@dataclass
class Builder:
    plan: QuantizationPlan
    targets: list[Target]
    path: Path
    calibration: Part | None
    device: str

    def build(self) -> Tuned:
        """Leave the finished package at `path`."""
        plan, samples = self.plan, self.calibration
        if samples is None or not plan.sites:
            tuned = Tuned(Selection())
        elif plan.policy.recipe == "smooth":
            tuned = self._search(samples)
        else:
            tuned = Tuned(
                Selection(plain_choices(plan, self._runner(plan.source.package), samples))
            )
        self._write(tuned.selection, tuned.correct_biases)
        choices, dropped = tuned.selection.choices, tuned.selection.dropped
        return replace(tuned, selection=Selection(follow_folds(choices, dropped), dropped))

    def judge(self, original: Package, samples: Part) -> OutputLosses:
        """Compare the saved package with the one that the user gave."""
        layout, fidelity = self.plan.source.layout, self._fidelity(self.targets)
        reference, candidate = self._runner(original), self._runner(open_package(self.path))
        writes = layout if layout and layout.is_language_model else None

        def cases() -> Iterator[Sample]:
            for number, sample in enumerate(samples):
                if writes and sample.row and number < _DECODED_ROWS:
                    yield token_sample(writes, sample.row, sample.name, _DECODED_TOKENS)
                else:
                    yield sample

        both = zip(reference.each_outputs(cases()), candidate.each_outputs(cases()), strict=True)
        tracked = console.track(cases(), "Verifying", len(samples))
        for sample, (expected, actual) in zip(tracked, both, strict=True):
            ids = writes.fit(sample.row).input_ids if writes and sample.row else None
            fidelity.add(reference.require_finite(sample, expected), actual, ids)
        return fidelity

    def _search(self, samples: Part) -> Tuned:
        plan = self.plan
        runner = self._runner(plan.source.package)
        references = self._references(runner, samples)
        targets = with_spreads(self.targets, [outputs for _, outputs in references.values()])
        runner.targets = targets
        choices, stand_ins = searched_choices(plan, runner, samples, samples.data.part(references))
        del runner

        def measure(concessions: Sequence[Concession], correct_biases: bool) -> float:
            self._write(select(stand_ins, concessions), correct_biases)
            candidate, strains, sizes = self._runner(open_package(self.path)), [], []
            made = candidate.each_outputs(sample for sample, _ in references.values())
            for _, expected in console.track(references.values(), "Trying a candidate"):
                fidelity = self._fidelity(targets)
                fidelity.add(expected, next(made))
                strains.append(fidelity.strain())
                sizes.append(len(expected[0]))
            return with_margin(strains, sizes)

        concessions = rank_concessions(choices, plan.shares, plan.policy.min_int8_share)
        allowed = allowed_loss(targets, plan.policy.kl_limit, plan.policy.cosine_limit)
        # In a convolutional network, a float16 input also breaks the int8 chain around it.
        chained = is_convolutional(plan.source.flow)
        least = 0 if chained else count_bargains(choices, concessions, allowed)
        return tune(choices, concessions, allowed, measure, least)

    def _references(self, runner: Runner, samples: Part) -> dict[int, tuple[Sample, list[Tensor]]]:
        """The samples for trials by index, at most a quarter of all, with the source's outputs."""
        count = min(max(len(samples) // 4, 1), _TRIAL_SAMPLES)
        references = {}
        vectors = elements = 0
        order = shuffled(samples, self.plan.policy.seed)[::-1][:count]
        made = runner.each_outputs(map(samples.data.read, order))
        for index in order:
            sample = samples.data.read(index)
            outputs = [output.clone() for output in runner.require_finite(sample, next(made))]
            references[index] = (sample, outputs)
            vectors += min(len(output) for output in outputs)
            elements += sum(output.numel() for output in outputs)
            if elements >= _TRIAL_ELEMENTS or (vectors >= _TRIAL_VECTORS and len(references) >= 8):
                break
        return references

    def _runner(self, package: Package) -> Runner:
        return Runner(package, self.targets, self.plan.source.flow.function.name, self.device)

    def _fidelity(self, targets: list[Target]) -> OutputLosses:
        return OutputLosses(targets, self.plan.policy.kl_limit, self.plan.policy.cosine_limit)

    def _write(self, selection: Selection, correct_biases: bool) -> None:
        plan, choices, dropped = self.plan, selection.choices, selection.dropped
        means = layer_means(choices, dropped) if correct_biases else {}
        refitted, smoothed = follow_folds(choices, dropped), still_smoothed(dropped)
        moments = layer_moments([*choices, *dropped])
        edits = [Edits(plan.source.flow, plan.weights, refitted, means, smoothed, moments)]
        edits += [Edits(flow, weights) for flow, weights in plan.others]
        if self.path.exists():
            shutil.rmtree(self.path)
        write_package(plan.source.package, edits, self._metadata(choices), self.path)

    def _metadata(self, choices: Sequence[Choice]) -> dict[str, str]:
        plan, samples = self.plan, self.calibration
        formats = {"uint8": "uint8 per-tensor asymmetric", "int8": "int8 per-tensor symmetric"}
        tables = {
            formats["uint8"] if weight.axis is None else "int8 per-row symmetric"
            for weight in plan.weights.values()
            if weight.role in ("embedding", "tied")
        }
        scheme = {
            "recipe": plan.policy.recipe,
            "function": plan.source.flow.function.name,
            "weights": "int8 per-channel symmetric",
            "embeddings": ", ".join(sorted(tables)) or None,
            "activations": formats[plan.policy.activations] if choices else None,
            "calibration": None
            if samples is None or not choices
            else {
                "sha256": samples.data.source.sha256,
                "samples": len(samples),
                "seed": plan.policy.seed,
            },
        }
        return {SCHEME_KEY: json.dumps(scheme), "corefit.weights": "int8"}
