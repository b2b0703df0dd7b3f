"""RNN, GRU and LSTM layers as scans, so that one compile serves every length.

Only the product with the hidden state is in the loop. That with the inputs is done for all steps at once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torchwick.control_flow.operators import scan
from torchwick.ir.scalar import FLOATS
from torchwick.ops.primitives import needs_autograd
from torchwick.ops.sequences import packed_places
from torchwick.ops.table import aten, require

_LEAST_ONEDNN_WIDTH = 32
_ONEDNN_LSTM = 2  # the op's `mode`

State = tuple[Tensor, ...]  # the hidden state, and for an LSTM the cell's


class Cell(NamedTuple):
    gates: int
    step: Callable[[Tensor, Tensor, State], State]  # from the gates' two parts, of the input and of the hidden state


def _lstm(of_input: Tensor, of_hidden: Tensor, state: State) -> State:
    # Added part by part: as the product's epilogue, the sum would read the input's gates across their rows.
    admits, keeps, candidate, shows = map(torch.add, of_input.chunk(4, -1), of_hidden.chunk(4, -1))
    memory = keeps.sigmoid() * state[1] + admits.sigmoid() * candidate.tanh()
    return shows.sigmoid() * memory.tanh(), memory


def _gru(of_input: Tensor, of_hidden: Tensor, state: State) -> State:
    parts = zip(of_input.chunk(3, -1), of_hidden.chunk(3, -1))
    resets, keeps, (new, old) = parts
    candidate = (new + torch.add(*resets).sigmoid() * old).tanh()
    return ((state[0] - candidate) * torch.add(*keeps).sigmoid() + candidate,)


CELLS: dict[Any, Cell] = {
    torch.lstm: Cell(4, _lstm),
    torch.gru: Cell(3, _gru),
    torch.rnn_tanh: Cell(1, lambda of_input, of_hidden, state: ((of_input + of_hidden).tanh(),)),
    torch.rnn_relu: Cell(1, lambda of_input, of_hidden, state: ((of_input + of_hidden).relu(),)),
}


class _Weights(NamedTuple):
    """Of one layer in one direction."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None
    hidden_bias: Tensor | None
    projection: Tensor | None


class _Stack(NamedTuple):
    """The arguments that both forms of the op have."""

    initial: Tensor | Sequence[Tensor]
    parameters: Sequence[Tensor]
    has_biases: bool
    layers: int
    dropout: float
    is_training: bool
    is_bidirectional: bool

    @property
    def states(self) -> State:
        return (self.initial,) if isinstance(self.initial, Tensor) else tuple(self.initial)

    def weights(self, cell: Cell, features: int, batch: int) -> list[_Weights]:
        """Declines whatever eager would refuse."""
        count = self.layers * (1 + self.is_bidirectional)
        require(len(self.states) == 1 + (cell.step is _lstm) and 0 <= self.dropout <= 1 and count > 0)
        require(all(state.ndim == 3 and state.shape[:2] == (count, batch) and state.numel() for state in self.states))
        shown, kept = self.states[0].shape[2], self.states[-1].shape[2]
        width = cell.gates * kept
        parameters = iter(self.parameters)
        found = []
        for number in range(count):
            given = features if number < 1 + self.is_bidirectional else shown * (1 + self.is_bidirectional)
            bias = (width,) if self.has_biases else None
            shapes = [(width, given), (width, shown), bias, bias, (shown, kept) if shown != kept else None]
            tensors: list[Any] = [shape and next(parameters, None) for shape in shapes]
            require(all(not shape or (x is not None and x.shape == shape) for x, shape in zip(tensors, shapes)))
            found.append(_Weights(*tensors))
        require(next(parameters, None) is None)
        return found


def recurrent(cell: Cell, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Takes the arguments of `torch.lstm` and its kin. It declines before it records anything."""
    require(len(args) == 8 and x.dtype in FLOATS[:2] and x.numel())
    is_packed = not isinstance(args[2], bool)
    stack = _Stack(*args[1:]) if is_packed else _Stack(*args[:-1])
    require(all(tensor.dtype == x.dtype for tensor in (*stack.states, *stack.parameters)))
    if is_packed:
        sizes = args[0]
        require(x.ndim == 2 and sizes.ndim == 1 and sizes.dtype == torch.int64 and stack.states[0].ndim == 3)
        weights = stack.weights(cell, x.shape[1], stack.states[0].shape[1])
        return _run_stack(cell, x, stack, weights, packed_places(sizes, stack.states[0].shape[1], x.shape[0]))
    batch_first = int(args[-1])
    require(x.ndim == 3 and x.shape[batch_first] > 1)
    weights = stack.weights(cell, x.shape[2], x.shape[1 - batch_first])
    y, *states = _run_stack(cell, x.transpose(0, 1) if batch_first else x, stack, weights, None)
    return y.transpose(0, 1) if batch_first else y, *states


def _run_stack(cell: Cell, x: Tensor, stack: _Stack, weights: list[_Weights], packing: Any) -> tuple[Tensor, ...]:
    finals: list[State] = []
    for layer in range(stack.layers):
        if layer and stack.dropout and stack.is_training:
            x = functional.dropout(x, stack.dropout)
        outputs = []
        for is_reversed in range(1 + stack.is_bidirectional):
            own = weights[len(finals)]
            flipped = functools.partial(_in_order, is_reversed=bool(is_reversed))
            initial = tuple(state[len(finals)] for state in stack.states)
            if packing is not None:
                gates = packing.unpacked(functional.linear(x, own.input, own.input_bias))
                state, y = _run_layer(cell, own, initial, flipped(gates), flipped(packing.is_present).unsqueeze(-1))
                y = packing.packed(flipped(y))
            elif cell.step is _lstm and _suits_onednn(x, own, initial):
                state, y = _run_on_onednn(x, own, initial, bool(is_reversed))
            else:
                state, y = _run_layer(cell, own, initial, functional.linear(flipped(x), own.input, own.input_bias))
                y = flipped(y)
            outputs.append(y)
            finals.append(state)
        x = torch.cat(outputs, -1) if stack.is_bidirectional else outputs[0]
    return x, *map(torch.stack, zip(*finals))


def _in_order(steps: Tensor, is_reversed: bool) -> Tensor:
    return steps.flip(0) if is_reversed else steps


def _suits_onednn(x: Tensor, weights: _Weights, initial: State) -> bool:
    """Eager's LSTM packs its weights once for all steps, which beats a scan on a batch, unless the layer is tiny."""
    is_usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled and x.dtype == torch.float32
    is_plain = weights.input_bias is not None and weights.projection is None
    is_wide = weights.hidden.shape[1] >= _LEAST_ONEDNN_WIDTH and x.shape[1] != 1
    return bool(is_usable and is_plain and is_wide) and not needs_autograd((x, *weights, *initial))


def _run_on_onednn(x: Tensor, weights: _Weights, initial: State, is_reversed: bool) -> tuple[State, Tensor]:
    operands = [tensor.contiguous() for tensor in (x, *weights, *initial) if tensor is not None]
    one_layer = {"num_layers": 1, "has_biases": True, "bidirectional": False, "batch_first": False, "train": False}
    with torch.no_grad():
        y, hidden, memory, _ = aten.mkldnn_rnn_layer.default(
            *operands, is_reversed, [], _ONEDNN_LSTM, weights.hidden.shape[1], **one_layer
        )
    return (hidden, memory), y


def _run_layer(cell: Cell, weights: _Weights, initial: State, *sequences: Tensor) -> tuple[State, Tensor]:
    """The sequences are the inputs' part of the gates and, if they were packed, where there are any."""

    def step(state: State, items: Sequence[Tensor]) -> tuple[State, Tensor]:
        hidden, *rest = cell.step(items[0], functional.linear(state[0], weights.hidden, weights.hidden_bias), state)
        new = (hidden if weights.projection is None else functional.linear(hidden, weights.projection), *rest)
        if len(items) > 1:
            new = tuple(torch.where(items[1], now, before) for now, before in zip(new, state))
        return new, new[0]

    return scan(step, initial, sequences)
