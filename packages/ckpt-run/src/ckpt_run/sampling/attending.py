"""Attention for one new token a row. PyTorch's kernel is eight times as slow on a lone query in
bfloat16 as on several."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode


class StackedQueries(TorchFunctionMode):
    """Inside, the heads that share keys are taken as the queries of one head."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is scaled_dot_product_attention and len(args) == 3 and args[0].shape[2] == 1:
            mask = kwargs.get("attn_mask")
            if mask is None or mask.shape[1] == 1:
                return _stacked(*args, **kwargs)
        return func(*args, **kwargs)


def _stacked(query: Tensor, key: Tensor, value: Tensor, **settings: Any) -> Tensor:
    rows, heads, _, width = query.shape
    sharing = heads // key.shape[1]
    stacked = query.reshape(rows, -1, sharing, width).expand(-1, -1, max(2, sharing), -1)
    found = scaled_dot_product_attention(stacked, key, value, **settings)
    return found[:, :, :sharing].reshape(rows, heads, 1, -1)
