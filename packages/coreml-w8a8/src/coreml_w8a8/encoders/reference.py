"""The model as transformers runs it: the source of the weights, and the judge of the package."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor

from coreml_w8a8.encoders.conversion_plan import EncoderPlan
from manifest_common import Checkpoint, Row, ToolError
from manifest_common.model.layout import CONFIG, TOKENIZER_FILES, WEIGHTS
from manifest_common.model.pooling import Dense

_CLASSES = {
    "classify": "AutoModelForSequenceClassification",
    "classify-tokens": "AutoModelForTokenClassification",
    "embed": "AutoModel",
}
# Model-written.
_TEXTS = (
    ("Thanks!",),
    ("My new card still has not arrived, and I ordered it 12 days ago.",),
    ("Maria Okafor left Lisbon in March to join a small observatory in Chile.",),
    ("The plot drags, but the last twenty minutes are a quiet delight.",),
    ("How long should rice rest?", "Leave the pot covered for ten minutes, off the heat."),
    ("Who repaired the bridge?", "Tides are caused by the pull of the Moon and the Sun."),
)


class Reference:
    def __init__(self, checkpoint: Checkpoint, plan: EncoderPlan) -> None:
        self.plan, self.source = plan, checkpoint.source
        self.model = _load(checkpoint, plan)
        self.dense = [_load_dense(step) for step in plan.pooling.dense]

    @torch.inference_mode()
    def __call__(self, inputs: Mapping[str, Any]) -> Tensor:
        """The float32 output for one padded row."""
        tensors = {name: torch.as_tensor(value).long() for name, value in inputs.items()}
        result = self.model(**tensors)
        if self.plan.task != "embed":
            return torch.as_tensor(result.logits)
        tokens = result.last_hidden_state[0][tensors["attention_mask"][0].bool()]
        pooled = {
            "cls": tokens[0],
            "max": tokens.amax(0),
            "mean": tokens.mean(0),
            "mean_sqrt_len_tokens": tokens.sum(0) / len(tokens) ** 0.5,
        }
        x = torch.cat([pooled[mode] for mode in self.plan.pooling.modes])[None]
        for module, step in zip(self.dense, self.plan.pooling.dense, strict=True):
            x = module(x)
            x = getattr(torch.nn.functional, step.activation)(x) if step.activation else x
        return torch.nn.functional.normalize(x) if self.plan.pooling.normalize else x

    def built_in_rows(self) -> list[Row]:
        """Short texts and pairs, then random ids that reach the last position and token type."""
        rows = []
        if self.source.side_files(TOKENIZER_FILES):
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.source.folder)
            for text in _TEXTS:
                encoded = tokenizer(*text)
                ids = encoded["input_ids"]
                rows.append(Row(ids, [1] * len(ids), encoded.get("token_type_ids")))
        config, random = self.model.config, np.random.default_rng(0)
        vocabulary = np.setdiff1d(np.arange(config.vocab_size), [config.pad_token_id or 0])
        for length in (self.plan.seq_len // 2, self.plan.seq_len):
            types = np.arange(length) * max(self.plan.token_types, 1) // length
            rows.append(
                Row(random.choice(vocabulary, length).tolist(), [1] * length, types.tolist())
            )
        return [row for row in rows if row.input_ids and max(row.input_ids) < config.vocab_size]


def _load(checkpoint: Checkpoint, plan: EncoderPlan) -> Any:
    source = checkpoint.source
    with tempfile.TemporaryDirectory() as scratch:
        folder = source.folder
        if len(checkpoint.headers) == 1 and WEIGHTS not in checkpoint.headers:
            # transformers looks for a lone weight file under that one name.
            folder, (name,) = Path(scratch), checkpoint.headers
            (folder / WEIGHTS).symlink_to((source.folder / name).resolve())
            (folder / CONFIG).symlink_to((source.folder / CONFIG).resolve())
        model, loading = getattr(transformers, _CLASSES[plan.task]).from_pretrained(
            folder,
            dtype=torch.float32,
            attn_implementation="eager",
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    if loading["mismatched_keys"]:
        raise ToolError(
            f"{source.name}: the shape of {min(loading['mismatched_keys'])[0]} does not fit "
            f"{CONFIG}; the config and the weights come from different models"
        )
    # transformers fills what is missing with random values. Embeddings never use the pooler.
    missing = sorted(
        name
        for name in loading["missing_keys"]
        if not (plan.task == "embed" and name.startswith("pooler."))
    )
    if missing:
        raise ToolError(
            f"{source.name} has no tensor {missing[0]}, which --task {plan.task} needs; "
            "choose the task that the model was trained for"
        )
    return model.eval()


def _load_dense(step: Dense) -> torch.nn.Linear:
    tensors = {name.removeprefix("linear."): t for name, t in load_file(step.weights).items()}
    if not {"weight"} <= set(tensors) <= {"weight", "bias"}:
        raise ToolError(f"{step.weights} must hold linear.weight, and at most linear.bias too")
    outputs, inputs = tensors["weight"].shape
    module = torch.nn.Linear(inputs, outputs, bias="bias" in tensors)
    module.load_state_dict(tensors)
    return module
