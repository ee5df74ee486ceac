"""Calls to a saved package, written out as an app would make them."""

from itertools import accumulate, pairwise

import numpy as np

import coreml_run
from coreml_export_llm import ExportOptions, export


def exported(source, output, **options):
    """Export without the built-in check, and load the package."""
    options = {"context": 48, "verify": False, "compile": False, **options}
    export(source, output, ExportOptions(**options))
    return coreml_run.load(output)


def stateful(model, ids, sizes):
    state, logits = model.make_state(), []
    for start, end in pairwise([0, *accumulate(sizes)]):
        mask = np.triu(np.full((end - start, end), -np.inf, np.float16), start + 1)
        inputs = {"inputIds": np.array([ids[start:end]], np.int32), "causalMask": mask[None, None]}
        logits.append(model.predict(inputs, state)["logits"][0])
    return np.concatenate(logits)


def swift_transformers(model, ids, sizes):
    """The library's mask is zeros, one wider than the tokens so far, in prefill too."""
    state, logits = model.make_state(), []
    for start, end in pairwise([0, *accumulate(sizes)]):
        inputs = {
            "inputIds": np.array([ids[start:end]], np.int32),
            "causalMask": np.zeros((1, 1, 1, end + 1), np.float16),
        }
        logits.append(model.predict(inputs, state)["logits"][0])
    return np.concatenate(logits)


def padded(model, ids, left, context=48):
    pad = (left, context - left - len(ids))
    inputs = {
        "input_ids": np.pad(np.array(ids, np.int32), pad, constant_values=7)[None],
        "attention_mask": np.pad(np.ones(len(ids), np.int32), pad)[None],
    }
    logits = model.predict(inputs)["logits"][0]
    assert np.isfinite(logits).all()
    return logits[left : left + len(ids)]


def operations(model):
    return list(model.package.function().block.ops)


def dictate(monkeypatch, ids):
    """Make a bundle answer with these tokens, whatever its scores."""
    tokens = iter(ids)
    monkeypatch.setattr("coreml_export_llm.commands.choosing.Chooser.pick", lambda *_: next(tokens))
