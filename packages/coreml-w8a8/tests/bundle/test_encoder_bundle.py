"""An encoder's bundle: what it holds, what its README tells an app, and `quantize` on it."""

import json

import pytest
import torch
from swift_examples import compiled_examples
from tokenizers import Tokenizer, models, normalizers
from w8a8_encoders import checkpoint, edit, letter_tokenizer, sentence_transformer
from w8a8_models import write_rows

from coreml_run import open_package, predict, read_bundle
from coreml_run.publishing import swift
from coreml_w8a8 import Policy, convert, quantize
from manifest_common import ToolError


def model_in(folder, **options):
    checkpoint(folder, **options)
    letter_tokenizer(folder)
    return folder


def test_a_bundle_has_all_that_an_app_needs_and_stays_true_when_quantized(command, tmp_path):
    folder = model_in(tmp_path / "my embedder")
    sentence_transformer(folder, {}, ("Normalize", None, None))
    prompts = {"query": 'say "hi"\n```', "document": ""}
    edit(folder / "config_sentence_transformers.json", prompts=prompts, similarity_fn_name="dot")
    (folder / "LICENSE").write_text("Terms")
    half, small = tmp_path / "half", tmp_path / "small"
    assert command("convert", folder, "--seq-len", "8,16", "-o", half).json["kind"] == "bundle"
    rows = write_rows(tmp_path / "rows.jsonl", [[2, 5 + i, 9, 40 - i, 3] for i in range(12)])
    quantize(half, small, rows, Policy(recipe="weights-only"))

    for path, weights in ((half, "fp16"), (small, "int8")):
        bundle, readme = read_bundle(path), (path / "README.md").read_text()
        assert bundle.package_path.name == "my-embedder.mlpackage"
        assert (
            bundle.metadata.items()
            >= {
                "weights": weights,
                "sequence_lengths": [8, 16],
                "minimum_os": "iOS18",
                "prompts": prompts,
                "embedding_width": 48,
                "normalized": True,
                "similarity": "dot",
            }.items()
        )
        assert json.loads(open_package(path).metadata["corefit.prompts"]) == prompts
        assert open_package(path).metadata["corefit.similarity"] == "dot"
        assert Tokenizer.from_file(str(path / "tokenizer/tokenizer.json")).encode("Ab").ids == [
            2,
            5,
            32,
            3,
        ]
        assert (path / "LICENSE").read_text() == "Terms"
        assert f"- Weights: {weights}\n" in readme and "--seq-len 8,16" in readme
        assert ("coreml-w8a8 quantize" in readme) == (path == small)
        assert all((path / n).read_bytes() == data for n, data in swift.package_files().items())
        assert compiled_examples(readme) == 1 and "Embedder(" in readme
    again = "convert", folder, "--no-verify", "--force", "-o", half
    assert command(*again, "--passage-prompt", "passage: ").code == 0
    prompts["document"] = "passage: "
    assert read_bundle(half).metadata["prompts"] == prompts
    assert json.loads(open_package(half).metadata["corefit.prompts"]) == prompts


@pytest.mark.parametrize(
    ("task", "kind"),
    [("classify", "Classifier"), ("classify-tokens", "Tagger"), ("answer", "Answerer")],
)
def test_the_card_and_the_metadata_serve_the_tasks_swift(tmp_path, task, kind):
    labels = {} if task == "answer" else {"id2label": {0: "O", 1: "B-PER", 2: "E-PER"}}
    convert(model_in(tmp_path / "model", task=task, **labels), tmp_path / "b", verify=False)
    card, metadata = (tmp_path / "b/README.md").read_text(), read_bundle(tmp_path / "b").metadata
    assert compiled_examples(card) == 1 and f"{kind}(" in card
    assert metadata["token_types"] == {"single": [0, 0, 0], "pair": [0, 0, 0, 1, 1]}
    tags = [tag and list(tag.values()) for tag in metadata.get("tags", ())]
    assert tags == ([None, ["PER", True, False], ["PER", False, True]] if kind == "Tagger" else [])


@pytest.mark.parametrize(("labels", "activation"), [(1, "Sigmoid"), (1, "Tanh"), (3, "Sigmoid")])
def test_a_cross_encoder_gives_its_own_scores(tmp_path, labels, activation):
    saved = {"activation_fn": f"torch.nn.modules.activation.{activation}"}
    names = dict(enumerate("abc"[:labels]))
    folder = tmp_path / "model"
    model = checkpoint(folder, task="classify", id2label=names, sentence_transformers=saved)
    letter_tokenizer(folder)
    convert(folder, bundle := tmp_path / "bundle", seq_len=8, verify=False)
    assert read_bundle(bundle).metadata["activation"] == activation.lower()
    with torch.no_grad():
        expected = getattr(torch.nn, activation)()(model(torch.tensor([[2, 5, 3]])).logits[0])
    (found,) = predict(bundle, texts="a")
    scores = found.outputs.get("scores") or {"a": found.outputs["score"]}
    assert [scores[name] for name in names.values()] == pytest.approx(expected.tolist(), abs=0.01)


def test_tokenizer_json_alone_gives_the_models_tokens(tmp_path):
    convert(folder := model_in(tmp_path / "model"), first := tmp_path / "first", verify=False)
    stored = json.dumps(json.loads((first / "tokenizer/tokenizer.json").read_text()), indent=1)
    (folder / "tokenizer.json").write_text(stored)
    convert(folder, tmp_path / "copied", verify=False)
    assert (tmp_path / "copied/tokenizer/tokenizer.json").read_text() == stored
    edit(folder / "tokenizer_config.json", do_lower_case=False, tokenizer_class="BertTokenizer")
    convert(folder, tmp_path / "cased", verify=False)
    cased = Tokenizer.from_file(str(tmp_path / "cased/tokenizer/tokenizer.json"))
    assert cased.encode("A").tokens[1] == "[UNK]"


def test_a_tokenizer_that_swift_transformers_cannot_load_is_named(tmp_path):
    checkpoint(folder := tmp_path / "model")
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0.0), ("a", -1.0)], unk_id=0))
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Nmt()])
    tokenizer.save(str(folder / "tokenizer.json"))
    convert(folder, bundle := tmp_path / "bundle", verify=False)
    assert "lacks its Nmt normalizer" in (bundle / "README.md").read_text()
    assert read_bundle(bundle).metadata["swift_lacks"] == "its Nmt normalizer"


def test_refusals_leave_nothing(tmp_path):
    checkpoint(folder := tmp_path / "model")
    with pytest.raises(ToolError, match=r"no tokenizer\.json.*\.mlpackage"):
        convert(folder, tmp_path / "bundle")
    letter_tokenizer(folder)
    with pytest.raises(ToolError, match=r"cannot write a \.mlmodelc"):
        convert(folder, tmp_path / "bundle.mlmodelc")
    with pytest.raises(ToolError, match="give 5 or more"):
        convert(folder, tmp_path / "bundle", seq_len=[4, 8])
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("kept", "width", "unit"), [(16, 16, False), (48, 48, True), (99, 48, True)]
)
def test_an_embedding_stays_normalized_unless_it_is_really_cut(tmp_path, kept, width, unit):
    sentence_transformer(folder := model_in(tmp_path / "model"), {}, ("Normalize", None, None))
    edit(folder / "config_sentence_transformers.json", truncate_dim=kept)
    convert(folder, tmp_path / "half", seq_len=8, verify=False)
    metadata = read_bundle(tmp_path / "half").metadata
    assert (metadata["embedding_width"], metadata["normalized"]) == (width, unit)


def test_nothing_private_gets_into_a_bundle_or_stays_in_one_that_is_quantized(command, tmp_path):
    secret = "hf_madeUpMadeUp"

    def holders(bundle):
        files = (path for path in bundle.rglob("*") if path.is_file())
        return [path.name for path in files if secret.encode() in path.read_bytes()]

    def plant(tokenizer, root):
        edit(tokenizer / "tokenizer_config.json", use_auth_token=secret)
        edit(tokenizer / "config.json", resume_from_checkpoint=secret)
        for path in (root / "LICENSE_KEY.txt", root / ".env", tokenizer / "notes.txt"):
            path.write_text(secret)

    folder, half, small = model_in(tmp_path / "model"), tmp_path / "half", tmp_path / "small"
    plant(folder, folder)
    (folder / "NOTICE").write_text("Terms")
    convert(folder, half, seq_len=8, verify=False)
    assert holders(half) == []

    plant(half / "tokenizer", half)  # as release 0.2 wrote it, or a user added to it
    card = (half / "README.md").read_text().replace("See NOTICE.", "See LICENSE_KEY.txt, NOTICE.")
    (half / "README.md").write_text(f'{card}added.append(["id": 9, "content": "{secret}"])\n')
    done = command("quantize", half, "--recipe", "weights-only", "--no-verify", "-o", small)
    assert done.code == 0 and ".env, LICENSE_KEY.txt, tokenizer/notes.txt" in done.err
    assert holders(small) == [] and ". See NOTICE.\n" in (small / "README.md").read_text()
    for name in ("NOTICE", "tokenizer/tokenizer.json"):
        assert (small / name).read_bytes() == (half / name).read_bytes()
