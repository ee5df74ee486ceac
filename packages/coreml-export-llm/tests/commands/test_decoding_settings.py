"""A model's decoding settings reach its bundle, and `generate` follows them like transformers."""

import json
import shutil
from pathlib import Path

import export_calls as calls
import export_models as models
import numpy as np
import pytest
import torch
import transformers

from coreml_export_llm import Sampling, generate
from coreml_export_llm.commands.choosing import Chooser
from coreml_export_llm.source import decoding

PROMPT = "Tides"
QUICK = ("--context", 48, "--no-verify")


@pytest.fixture(scope="module")
def model():
    """It repeats itself."""
    made = models.make_model()
    made.get_input_embeddings().weight.data *= 3
    return made


@pytest.fixture(scope="module")
def plain_bundle(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoding")
    calls.exported(models.save(model, folder / "m"), folder / "b")
    return folder / "b"


def theirs(model, prompt=PROMPT, **settings):
    ids = torch.tensor([models.tokenizer().encode(prompt).ids])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=models.tokenizer())
    return model.generate(ids, tokenizer=tokenizer, **settings)[0, ids.shape[1] :].tolist()


# Each is made from the plain answer and the prompt, so that it changes that answer.
GREEDY = {
    "repetition_penalty": lambda new, ids: 3,
    "encoder_repetition_penalty": lambda new, ids: 30.0,
    "no_repeat_ngram_size": lambda new, ids: 1,
    "encoder_no_repeat_ngram_size": lambda new, ids: 1,
    "sequence_bias": lambda new, ids: [[[new[1], 77], 90.0]],
    "bad_words_ids": lambda new, ids: [new[1:3]],
    "suppress_tokens": lambda new, ids: [new[2]],
    "begin_suppress_tokens": lambda new, ids: [new[0]],
    "forced_eos_token_id": lambda new, ids: 2,
    "exponential_decay_length_penalty": lambda new, ids: [1, 50.0],
    "max_new_tokens": lambda new, ids: 3,
    "max_length": lambda new, ids: len(ids) + 2,
    "max_time": lambda new, ids: 0,
    "stop_strings": lambda new, ids: [models.tokenizer().decode(new[3:5])],
}


@pytest.mark.parametrize("key", [*GREEDY, "min_length", "min_new_tokens", "forced_bos_token_id"])
def test_the_text_is_transformers(model, plain_bundle, tmp_path, key):
    prompt = "" if key == "forced_bos_token_id" else PROMPT
    ids = models.tokenizer().encode(prompt).ids
    base = {"max_length": len(ids) + 7}
    if key.startswith("min_"):
        base["sequence_bias"] = [[[2], 90.0]]
    if key == "encoder_no_repeat_ngram_size":
        base["sequence_bias"] = [[[ids[-1]], 90.0]]
    plain = theirs(model, prompt, **base)
    settings = base | {key: GREEDY[key](plain, ids) if key in GREEDY else len(ids) + 3}
    as_float = {key: float(settings[key])} if key == "repetition_penalty" else {}
    wanted = theirs(model, prompt, **settings | as_float)
    assert wanted != plain
    bundle = shutil.copytree(plain_bundle, tmp_path / "b")
    models.edit_json(bundle / "metadata.json", generation=settings)
    assert "".join(generate(bundle, prompt, chat=False)) == models.tokenizer().decode(wanted)


@pytest.mark.parametrize(
    ("settings", "asked", "shares"),
    [
        ({}, Sampling(temperature=1), [0.1, 0.6, 0.3]),
        ({}, Sampling(temperature=0.5), [1 / 46, 36 / 46, 9 / 46]),
        ({}, Sampling(temperature=1, top_k=2), [0, 2 / 3, 1 / 3]),
        ({}, Sampling(temperature=1, top_p=0.7), [0, 2 / 3, 1 / 3]),
        ({}, Sampling(temperature=1, top_p=0.5), [0, 1, 0]),
        ({"temperature": 2}, Sampling(), [0, 1, 0]),
        ({"do_sample": True}, Sampling(temperature=0), [0, 1, 0]),
        ({"do_sample": True, "top_k": 0}, Sampling(), [0.1, 0.6, 0.3]),
        ({"do_sample": True, "top_k": 1}, Sampling(top_k=2), [0, 2 / 3, 1 / 3]),
        ({"do_sample": True, "temperature": 0.5, "min_p": 0.2}, Sampling(), [0, 0.8, 0.2]),
        ({"do_sample": True, "typical_p": 0.2}, Sampling(), [0, 0, 1]),
        ({"do_sample": True, "top_h": 0.1}, Sampling(), [0, 1, 0]),
        ({"do_sample": True, "epsilon_cutoff": 0.2}, Sampling(), [0, 2 / 3, 1 / 3]),
        ({"do_sample": True, "eta_cutoff": 0.4}, Sampling(), [0, 2 / 3, 1 / 3]),
    ],
)
def test_sampled_frequencies(settings, asked, shares):
    chooser, logits = Chooser(settings, asked, [1], []), np.log([0.1, 0.6, 0.3])
    counts = np.bincount([chooser.pick([1], logits) for _ in range(500)], minlength=3)
    np.testing.assert_allclose(counts / 500, shares, atol=0.05)


def recorded(run, folder):
    assert run("export", folder, "-o", "b", "--force", *QUICK).code == 0
    return json.loads(Path("b/metadata.json").read_text()).get("generation")


def test_config_json_counts_only_without_a_generation_config(run, editable):
    models.edit_config(editable, repetition_penalty=1.3, num_beams=1, max_length=20)
    models.edit_json(editable / "generation_config.json", do_sample=True, chat_format="chatml")
    assert recorded(run, editable) == {"do_sample": True, "top_k": 50}
    texts = {run("generate", "b", "Hi", "--max-new-tokens", 6, "--seed", s).out for s in (1, 2)}
    assert len(texts) == 2
    (editable / "generation_config.json").unlink()
    assert recorded(run, editable) == {"repetition_penalty": 1.3}
    assert "repetition_penalty" in Path("b/README.md").read_text()


def test_what_cannot_be_followed_is_refused_by_name(run, editable):
    models.edit_json(editable / "generation_config.json", num_beams=4)
    assert recorded(run, editable) == {"num_beams": 4}
    run("generate", "b", "Hi").refused("num_beams")
    models.edit_json(Path("b/metadata.json"), generation={"mirostat": 1})
    run("generate", "b", "Hi").refused("mirostat")
    models.edit_json(editable / "generation_config.json", bad_words_ids=[[9999]])
    run("export", editable, "-o", "c").refused("generation_config.json", "bad_words_ids")


# These steer speed, outputs other than the text, or a search that is refused. Ids are kept apart.
INERT = """early_stopping length_penalty diversity_penalty num_beam_groups low_memory use_mtp
use_cache cache_implementation cache_config max_cache_len renormalize_logits remove_invalid_values
output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
pad_token_id bos_token_id eos_token_id decoder_start_token_id is_assistant num_assistant_tokens
num_assistant_tokens_schedule assistant_confidence_threshold prompt_lookup_num_tokens
max_matching_ngram_size assistant_early_exit assistant_lookbehind target_lookbehind
assistant_ensemble_weight speculation_type compile_config disable_compile prefill_chunk_size
continuous_batching_config transformers_version _from_model_config"""


def test_the_tables_know_each_of_transformers_settings():
    known = {*decoding.APPLIED, *decoding.REFUSED, *INERT.split()}
    assert not transformers.GenerationConfig().to_dict().keys() - known
