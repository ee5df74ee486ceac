"""Turn calibration data into a grid for each site."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_

import numpy as np

from coreml_w8a8.measuring.calibration import Part, Sample, token_sample
from coreml_w8a8.measuring.execution import Runner
from coreml_w8a8.measuring.ranges import Range, measure_ranges
from coreml_w8a8.measuring.sensitivity import measure_sensitivity
from coreml_w8a8.measuring.targets import Target
from coreml_w8a8.planning.folding import can_smooth, find_fold, find_repeats
from coreml_w8a8.planning.placement import Site, is_convolutional
from coreml_w8a8.planning.run_plan import QuantizationPlan
from coreml_w8a8.policy import DEFAULT_MAX_KL, DEFAULT_MIN_COSINE
from coreml_w8a8.search.pairing import output_choice
from coreml_w8a8.search.rotating import offer_rotation
from coreml_w8a8.search.smoothing import EXPONENTS, Choice, Readers, plain_choice, search_choice
from manifest_common.terminal import console

# The probe takes at least the first number of samples, and more until it has this many tokens.
_PROBE_SAMPLES = (8, 64)
_PROBE_TOKENS = 1024
_TOKENS_IF_NONE = 64  # What an image or array counts as.
_LONGEST_PROBE_ROW = 512  # The backward pass keeps a whole row's activations.
_HEADROOM_BUDGET = 0.2  # The part of the fidelity limit that wider grids may use up.


def plain_choices(plan: QuantizationPlan, runner: Runner, samples: Part) -> list[Choice]:
    tracked = console.track(samples, "Calibrating", len(samples))
    ranges = measure_ranges(runner, plan.sites, tracked)
    return [plain_choice(site, ranges[site], plan.policy.activations) for site in plan.sites]


def shuffled(samples: Part, seed: int) -> list[int]:
    """The probe takes samples from the start of this order, and the trials from its end."""
    return [int(i) for i in np.random.default_rng(seed).permutation(sorted(samples.indices))]


def searched_choices(
    plan: QuantizationPlan, runner: Runner, samples: Part, tried: Part
) -> tuple[list[Choice], list[Choice]]:
    """Choices whose ranges cover all samples, and the same with the `tried` ones left out.

    A range never clips the samples that it came from, so a trial on those would flatter it.
    """
    source, policy, sites = plan.source, plan.policy, plan.sites
    probed = _probe_samples(samples, policy.seed)
    rest = samples.data.part(samples.indices - probed.indices - tried.indices)
    parts = {
        part: measure_ranges(runner, plan.all_sites, console.track(part, "Calibrating", len(part)))
        for part in (rest, probed, tried)
        if part
    }

    def covering(site: Site, without: Part | None) -> Range:
        found = [ranges[site] for part, ranges in parts.items() if part != without]
        return reduce(or_, found) if found else covering(site, None)

    function, device = source.flow.function.name, str(runner.model.device)
    probes = measure_sensitivity(
        Runner(source.package, runner.targets, function, device, "float32"),
        source.flow,
        sites,
        console.track(_shortened(plan, probed), "Measuring sensitivity", len(probed)),
        len(probed),
        policy.seed,
    )
    convolutional, slack = is_convolutional(source.flow), _slack(plan, runner.targets)
    flow, dtype = source.flow, policy.activations

    def ranges(site: Site) -> tuple[Range, list[Range]]:
        return covering(site, probed), [covering(site, None), covering(site, without=tried)]

    def search_alone(site: Site) -> list[Choice]:
        probe, smooth = probes[site], can_smooth(flow, site, plan.weights)
        fold = find_fold(flow, site, sites, plan.weights, policy) if smooth else ()
        smooth = smooth and (bool(fold) or not site.in_block)
        readers = Readers(flow, site, probe, fold) if smooth else None
        both = search_choice(
            flow, site, probe, *ranges(site), dtype, readers, fold, convolutional, slack[site]
        )
        # A language model's head has no share, so float16 is the cheaper concession for it.
        has_share = any(plan.shares[op] for op in site.layers)
        if readers and has_share and policy.rotation == "auto" and not convolutional:
            return offer_rotation(flow, both, probe, readers, fold)
        return both

    def search_together(group: list[Site]) -> dict[Site, list[Choice]]:
        """The weights undo the factors for all, so a site left in float16 keeps them too."""
        common = reduce(or_, (covering(site, without=tried) for site in group))
        candidates: dict[float | None, dict[Site, list[Choice]]] = {e: {} for e in EXPONENTS}
        for site in group:
            readers = Readers(flow, site, probes[site], (), common)
            for e, found in candidates.items():
                both = search_choice(
                    flow, site, probes[site], *ranges(site), dtype, readers, (), exponents=[e]
                )
                found[site] = [replace(choice, keeps_factors=e is not None) for choice in both]

        def harm(found: dict[Site, list[Choice]]) -> float:
            return sum(final.harm or 0.0 for final, _ in found.values())

        return min(candidates.values(), key=harm)

    repeats: dict[Site, list[Choice]] = {}
    for group in find_repeats(flow, sites, plan.weights):
        repeats |= search_together(group)
    final: list[Choice] = []
    for_trials: list[Choice] = []
    for site in console.track(sites, "Searching"):
        both, probe = repeats.get(site) or search_alone(site), probes.pop(site)
        for found, choice, without in ((final, both[0], None), (for_trials, both[1], tried)):
            outputs = {
                op: output_choice(plan, op, covering(after, without), probe)
                for op in site.layers
                if (after := plan.outputs.get(op))
            }
            found.append(replace(choice, outputs=outputs))
    return final, for_trials


def allowed_loss(targets: Sequence[Target], max_kl: float, min_cosine: float) -> float:
    """In the units of harm."""
    return min(max_kl if target.metric == "kl" else 1 - min_cosine for target in targets)


def _slack(plan: QuantizationPlan, targets: Sequence[Target]) -> dict[Site, float]:
    """The harm that each site of a convolutional network may trade for headroom.

    Its channels detect features, and one that calibration barely woke can go several times
    higher on a new subject. No calibration sample shows that cost, so the search cannot price it.
    The fewer positions a site has, the less its range is known and the more one clipped value
    matters, so pooled features get the most.
    """
    # A loose limit is no reason to waste precision.
    kl = min(plan.policy.kl_limit, DEFAULT_MAX_KL)
    cosine = max(plan.policy.cosine_limit, DEFAULT_MIN_COSINE)
    allowed = allowed_loss(targets, kl, cosine)
    claims = {}
    for site in plan.sites:
        sizes = enumerate(plan.source.flow.shape(site.tensor))
        claims[site] = math.prod(size or 1 for axis, size in sizes if axis != site.axis) ** -0.5
    unit = _HEADROOM_BUDGET * allowed / sum(claims.values())
    return {site: unit * claim for site, claim in claims.items()}


def _probe_samples(samples: Part, seed: int) -> Part:
    fewest, most = _PROBE_SAMPLES
    chosen: list[int] = []
    tokens = 0
    for index in shuffled(samples, seed)[: min(most, max(len(samples) // 2, 1))]:
        if len(chosen) >= fewest and tokens >= _PROBE_TOKENS:
            break
        chosen.append(index)
        tokens += samples.data.tokens[index] or _TOKENS_IF_NONE
    return samples.data.part(chosen)


def _shortened(plan: QuantizationPlan, samples: Part) -> Iterator[Sample]:
    layout = plan.source.layout
    for sample in samples:
        if layout and layout.is_language_model and sample.row:
            ids = sample.row.input_ids[:_LONGEST_PROBE_ROW]
            yield token_sample(layout, layout.fit(ids), sample.name)
        else:
            yield sample
