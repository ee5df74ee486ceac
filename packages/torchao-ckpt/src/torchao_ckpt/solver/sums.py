"""Sums over tokens, from which a weight's sensitivity follows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ckpt_run.rounding.feedback import add_products, mirror
from manifest_common import ToolError

# A token counts for at most this many usual ones, so that a few cannot decide the rounding.
_CLIP = 5.0


@dataclass(frozen=True)
class Sensitivity:
    """An error `e` in row r adds about `rows[r] * e @ hessian @ e / 2` to the mean loss.

    `between_rows` has the products of the outputs' gradients, at any scale, if they were kept.
    """

    hessian: Tensor
    rows: Tensor
    between_rows: Tensor | None = None

    def checked(self, key: str) -> "Sensitivity":
        if not (self.hessian.isfinite().all() and self.rows.isfinite().all()):
            raise ToolError(
                f"the inputs or gradients of {key} are not finite on the calibration rows"
            )
        return self


class Sums:
    def __init__(self, relates_rows: bool = False) -> None:
        self.tokens = 0
        self._outputs = Sums() if relates_rows else None
        self._energy = torch.zeros(3, dtype=torch.float64)  # see `hessian`
        self._products = self.rows = torch.zeros(())

    def add(self, inputs: Tensor, weights: Tensor, rows: Tensor) -> None:
        """The products are taken in the type of `inputs`, and added up in float32."""
        self._count(inputs, weights, rows)
        add_products(self._products, inputs * weights.sqrt().to(inputs.dtype)[:, None])

    def _count(self, inputs: Tensor, weights: Tensor, rows: Tensor) -> None:
        if not self.tokens:
            self._products = weights.new_zeros(inputs.shape[-1], inputs.shape[-1])
        self.rows = self.rows + rows
        self.tokens += len(weights)

    def add_linear(self, inputs: Tensor, coherence: float, gradient: Tensor) -> None:
        """A linear's inputs, and the gradient at its outputs.

        Where a row's tokens meet in one output, an error that they share adds up. `coherence` is
        the share of those terms between tokens that counts.
        """
        inputs, squares = inputs.to(gradient.dtype), gradient.flatten(0, -2).float().square()
        # A gradient is one random draw, so its size predicts other text better than its square.
        costs = squares.sum(1)
        weights = costs.sqrt()
        sizes = torch.linalg.vector_norm(inputs.flatten(0, -2), dim=1).float().square()
        sizes = sizes.minimum(_CLIP * sizes.median() + 1e-30)
        self._energy += torch.stack([costs.sum(), costs @ sizes, weights @ sizes]).cpu()
        if self._outputs:
            shares = weights.reciprocal().nan_to_num(0, 0)
            self._outputs.add(gradient.flatten(0, -2), shares, torch.zeros(()))
        if not coherence or inputs.ndim != 3:
            self.add(inputs.flatten(0, -2), weights, squares.sum(0))
            return
        self._count(inputs, weights, squares.sum(0))
        shrink = weights.rsqrt().nan_to_num(0, 0).view(*inputs.shape[:2], 1)
        gradient = gradient * shrink.to(gradient.dtype)
        pairs = gradient @ gradient.mT * coherence
        pairs = pairs.diagonal_scatter(weights.view(len(pairs), -1).to(pairs.dtype), 0, 1, 2)
        add_products(self._products, inputs.flatten(0, 1), (pairs @ inputs).flatten(0, 1))

    def add_lookup(self, gradient: Tensor) -> None:
        """The gradient at rows that were looked up in a table."""
        flat = gradient.flatten(0, -2)
        sizes = flat.square().sum(1).clamp(min=1e-30)
        self.add(flat, (_CLIP * sizes.mean() / sizes).clamp(max=1), torch.zeros(()))

    def hessian(self) -> Tensor | None:
        """A linear's, if any gradient reached it, at the size that the squares would give it."""
        cost, true, weighted = self._energy.tolist()
        if not cost:
            return None
        return self.products().mul_(true / cost / (weighted or 1))

    def between_rows(self) -> Tensor | None:
        return self._outputs.products() if self._outputs else None

    def products(self) -> Tensor:
        """XᵀX, once all is added."""
        return mirror(self._products)
