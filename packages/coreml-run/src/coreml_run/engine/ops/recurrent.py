"""RNN, GRU and LSTM over inputs of shape [steps, batch, features].

In the `reverse` direction the outputs are in the order computed, last input first. Only a
bidirectional LSTM puts its backward half back in the order of the input.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from coreml_run.engine.opdef import OpDef
from coreml_run.engine.ops.activation import sigmoid_hard
from coreml_run.engine.ops.arguments import choose, one_of

# Recurrent ops cannot give an activation parameters, so each has its defaults.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "scaled_tanh": torch.tanh,
    "relu": torch.relu,
    "hard_sigmoid": sigmoid_hard,
    "sigmoid_hard": sigmoid_hard,
    "linear": lambda x: x,
}


def _in_order(x: Tensor, direction: str) -> Tensor:
    return x.flip(0) if one_of("direction", direction, "forward", "reverse") == "reverse" else x


def _outputs(states: list[Tensor], output_sequence: bool) -> Tensor:
    return torch.stack(states if output_sequence else states[-1:])


def rnn(
    x: Tensor,
    initial_h: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    activation: str = "tanh",
) -> tuple[Tensor, Tensor]:
    activate = choose("activation", activation, _ACTIVATIONS)
    h, states = initial_h, []
    for step in F.linear(_in_order(x, direction), weight_ih, bias):
        h = activate(step + F.linear(h, weight_hh))
        states.append(h)
    return _outputs(states, output_sequence), h


def gru(
    x: Tensor,
    initial_h: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    recurrent_activation: str = "sigmoid",
    activation: str = "tanh",
    reset_after: bool = False,
    input_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Weights are stacked as reset, output, update. iOS 18's `reset_after` is PyTorch's GRU."""
    gate = choose("recurrent_activation", recurrent_activation, _ACTIVATIONS)
    activate = choose("activation", activation, _ACTIVATIONS)
    w_reset, w_output, w_update = weight_hh.chunk(3)
    b_reset, b_output, b_update = (None, None, None) if bias is None else bias.chunk(3)
    h, states = initial_h, []
    for step in F.linear(_in_order(x, direction), weight_ih, input_bias):
        x_reset, x_output, x_update = step.chunk(3, -1)
        reset = gate(x_reset + F.linear(h, w_reset, b_reset))
        update = gate(x_update + F.linear(h, w_update, b_update))
        if reset_after:
            remembered = reset * F.linear(h, w_output, b_output)
        else:
            remembered = F.linear(reset * h, w_output, b_output)
        h = (1 - update) * activate(x_output + remembered) + update * h
        states.append(h)
    return _outputs(states, output_sequence), h


def lstm(
    x: Tensor,
    initial_h: Tensor,
    initial_c: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None = None,
    peephole: Tensor | None = None,
    weight_ih_back: Tensor | None = None,
    weight_hh_back: Tensor | None = None,
    bias_back: Tensor | None = None,
    peephole_back: Tensor | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    recurrent_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    activation: str = "tanh",
    clip: float | None = None,
) -> tuple[Tensor, ...]:
    """Weights are stacked as input, forget, output, cell."""
    gate = choose("recurrent_activation", recurrent_activation, _ACTIVATIONS)
    activate_cell = choose("cell_activation", cell_activation, _ACTIVATIONS)
    activate = choose("activation", activation, _ACTIVATIONS)

    def sweep(
        steps: Tensor, h: Tensor, c: Tensor, weight: Tensor, peep: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        p_input, p_forget, p_output = (0.0, 0.0, 0.0) if peep is None else peep.chunk(3)
        states = []
        for step in steps:
            enter, forget, output, cell = (step + F.linear(h, weight)).chunk(4, -1)
            c = gate(forget + c * p_forget) * c + gate(enter + c * p_input) * activate_cell(cell)
            if clip is not None:
                c = c.clamp(-clip, clip)
            h = gate(output + c * p_output) * activate(c)
            states.append(h)
        return _outputs(states, output_sequence), h, c

    if one_of("direction", direction, "forward", "reverse", "bidirectional") != "bidirectional":
        steps = F.linear(_in_order(x, direction), weight_ih, bias)
        return sweep(steps, initial_h, initial_c, weight_hh, peephole)
    if weight_ih_back is None or weight_hh_back is None:
        raise ValueError("a bidirectional LSTM needs weight_ih_back and weight_hh_back")
    (h, h_back), (c, c_back) = initial_h.chunk(2, -1), initial_c.chunk(2, -1)
    forward = sweep(F.linear(x, weight_ih, bias), h, c, weight_hh, peephole)
    steps = F.linear(x.flip(0), weight_ih_back, bias_back)
    y_back, h_back, c_back = sweep(steps, h_back, c_back, weight_hh_back, peephole_back)
    backward = y_back.flip(0), h_back, c_back
    return tuple(torch.cat(pair, -1) for pair in zip(forward, backward, strict=True))


TABLE = {"gru": OpDef(gru), "lstm": OpDef(lstm), "rnn": OpDef(rnn)}
