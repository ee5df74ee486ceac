"""From a model's last hidden states to what it is used for: logits or an embedding."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from ckpt_run.model.facts import Config
from ckpt_run.model.pooling import Pooling
from ckpt_run.running.loading import StreamedModel
from ckpt_run.running.modules import forward_replaced

Tensors = Mapping[str, Tensor]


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
        output = streamed.model(input_ids=ids, use_cache=False)
    if "start_logits" in output:
        return torch.cat([output.start_logits, output.end_logits]).T.float()
    logits: Tensor = output.logits[0]
    return logits.float()


class Pooler:
    """sentence-transformers' modules, on [rows, tokens, hidden] states with no padding.

    It reads their configs by itself, so that it can disagree with a conversion of them.
    """

    def __init__(self, pooling: Pooling) -> None:
        self._pooling = pooling
        self._stored = [load_file(m.weights) if m.weights else {} for m in pooling.modules]

    def __call__(self, states: Tensor) -> Tensor:
        x = states.float().cpu()
        for module, stored in zip(self._pooling.modules, self._stored, strict=True):
            x = _MODULES[module.kind](x, module.config, {k: v.float() for k, v in stored.items()})
        return x[:, : self._pooling.width]


def _pool(x: Tensor, config: Config, _: Tensors) -> Tensor:
    ranks = torch.arange(1.0, x.shape[1] + 1)
    pooled = {
        "cls": x[:, 0],
        "max": x.amax(1),
        "mean": x.mean(1),
        "mean_sqrt_len_tokens": x.sum(1) / x.shape[1] ** 0.5,
        "weightedmean": ranks @ x / ranks.sum(),
        "lasttoken": x[:, -1],
    }
    switched_on = {key.removeprefix("pooling_mode_") for key, value in config.items() if value}
    older = [mode for mode in pooled if switched_on & {mode, f"{mode}_token", f"{mode}_tokens"}]
    modes = config.get("pooling_mode", older or "mean")
    return torch.cat([pooled[mode] for mode in ([modes] if isinstance(modes, str) else modes)], 1)


def _dense(x: Tensor, config: Config, stored: Tensors) -> Tensor:
    activation = getattr(torch.nn, config.get("activation_function", "Tanh").split(".")[-1])()
    y: Tensor = activation(functional.linear(x, stored["linear.weight"], stored.get("linear.bias")))
    if not config.get("use_residual"):
        return y
    return y + (x if x.shape == y.shape else x @ stored["residual.weight"].T)


def _layer_norm(x: Tensor, _: Config, stored: Tensors) -> Tensor:
    return functional.layer_norm(x, x.shape[1:], stored["norm.weight"], stored["norm.bias"])


_MODULES: dict[str, Callable[[Tensor, Config, Tensors], Tensor]] = {
    "Pooling": _pool,
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": lambda x, _, __: functional.normalize(x),
    "Dropout": lambda x, _, __: x,
}
