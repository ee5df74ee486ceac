"""A LLaVA as they are published: a sparse text config, and a processor."""

import json

import pytest
import torch
import transformers as tf
from prune_models import IDS, save_tokenizer

from ckpt_prune import Selection, prune

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llava")
    vision = SIZES | {"num_hidden_layers": 2, "image_size": 16, "patch_size": 8}
    torch.manual_seed(0)
    config = tf.LlavaConfig(text_config=dict(SIZES), vision_config=vision)
    model = tf.LlavaForConditionalGeneration(config).eval()
    model.save_pretrained(folder)
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=save_tokenizer(folder))
    tf.LlavaProcessor(tf.CLIPImageProcessor(), tokenizer).save_pretrained(folder)
    stated = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stated | {"text_config": SIZES}))
    del model.model.language_model.layers[2:]
    return folder, model(IDS, use_cache=False).logits


@pytest.mark.parametrize("keep_vision", [False, True])
def test_the_cut_loads_with_its_processor(llava, tmp_path, keep_vision):
    folder, wanted = llava
    prune(folder, tmp_path / "out", Selection(layers=2), keep_vision=keep_vision)
    auto = tf.AutoModelForImageTextToText if keep_vision else tf.AutoModelForCausalLM
    torch.testing.assert_close(auto.from_pretrained(tmp_path / "out")(IDS).logits, wanted)
    processor = tf.AutoProcessor.from_pretrained(tmp_path / "out")
    assert isinstance(processor, tf.LlavaProcessor) == keep_vision
