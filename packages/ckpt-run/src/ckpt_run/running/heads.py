"""From a model's last hidden states to what it is used for: logits or an embedding."""

from collections.abc import Sequence
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from ckpt_run.running.loading import StreamedModel
from ckpt_run.running.modules import forward_replaced
from manifest_common import ToolError
from manifest_common.model.pooling import Pooling


class _Given(dict[str, Tensor]):
    """Stands in for a body's output: hidden states, and no cache, attentions or router logits."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self.get(name)

    def __getitem__(self, key: Any) -> Any:
        return self.get(key) if isinstance(key, str) else tuple(self.values())[key]


@torch.no_grad()
def token_logits(streamed: StreamedModel, states: Tensor) -> Tensor:
    """The model's own head, with its scale and soft cap, on [positions, hidden] states."""
    given = _Given(last_hidden_state=states.to(streamed.device, streamed.skeleton.dtype)[None])
    ids = torch.zeros(1, len(states), dtype=torch.long, device=streamed.device)
    with forward_replaced(streamed.body, lambda *_, **__: given):
        logits: Tensor = streamed.model(input_ids=ids, use_cache=False).logits[0]
    return logits.float()


class Pooler:
    """sentence-transformers' modules, on [rows, tokens, hidden] states with no padding."""

    def __init__(self, pooling: Pooling) -> None:
        self._pooling = pooling
        self._dense: Sequence[Any] = [load_file(step.weights) for step in pooling.dense]
        for step, tensors in zip(pooling.dense, self._dense, strict=True):
            if not {"linear.weight"} <= set(tensors) <= {"linear.weight", "linear.bias"}:
                raise ToolError(
                    f"{step.weights} must hold linear.weight, and at most linear.bias too"
                )

    def __call__(self, states: Tensor) -> Tensor:
        states = states.float().cpu()
        pooled = {
            "cls": states[:, 0],
            "max": states.amax(1),
            "mean": states.mean(1),
            "mean_sqrt_len_tokens": states.sum(1) / states.shape[1] ** 0.5,
        }
        x = torch.cat([pooled[mode] for mode in self._pooling.modes], dim=1)
        for step, tensors in zip(self._pooling.dense, self._dense, strict=True):
            x = x @ tensors["linear.weight"].float().T + tensors.get("linear.bias", 0)
            x = getattr(functional, step.activation)(x) if step.activation else x
        return functional.normalize(x) if self._pooling.normalize else x
