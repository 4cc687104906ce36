"""Recurrent layers, their cells, and packed sequences."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch

from .._active import tracer
from .layer_operands import common_type, dropped, require, require_floats
from .products import linear
from .table import known, rule
from .value import Value, concat, constant, full, op, ops, where

_GATES = {"tanh": 1, "relu": 1, "gru": 3, "lstm": 4}

#: One direction's parameters: the input's weight and the hidden state's, perhaps their biases, perhaps a projection.
Parameters = Sequence[Value]


def _gates(x: Value, axis: int, count: int) -> list[Value]:
    size = x.shape[axis] // count
    return [x.slice(axis, at * size, (at + 1) * size) for at in range(count)]


def _step(cell: str, from_input: Value, from_hidden: Value, states: Sequence[Value]) -> list[Value]:
    """The next states, given what the input and the hidden state add to the gates."""
    if cell == "gru":
        reset, update, _ = (op("sigmoid", gate) for gate in _gates(from_input + from_hidden, -1, 3))
        candidate = op("tanh", _gates(from_input, -1, 3)[2] + reset * _gates(from_hidden, -1, 3)[2])
        return [candidate + update * (states[0] - candidate)]
    if cell != "lstm":
        return [op(cell, from_input + from_hidden)]
    admit, keep, candidate, show = _gates(from_input + from_hidden, -1, 4)
    memory = op("sigmoid", keep) * states[1] + op("sigmoid", admit) * op("tanh", candidate)
    return [op("sigmoid", show) * op("tanh", memory), memory]


def _cell(cell: str, x: Value, state: Value | list[Value], *parameters: Any) -> Value | tuple[Value, ...]:
    states = state if isinstance(state, list) else [state]
    dtype, (of_input, of_hidden, *biases) = common_type(x, *states, *parameters), parameters
    x, *states = (each.to(dtype) for each in (x, *states))
    size = (x.shape[0], of_hidden.shape[0] // _GATES[cell])
    require(all(each.shape == size for each in states), f"Expected hidden size {size}, got {list(states[0].shape)}")
    states = _step(cell, linear(x, of_input, biases[0]), linear(states[0], of_hidden, biases[1]), states)
    return tuple(states) if cell == "lstm" else states[0]


def _stacked(parts: Sequence[Value]) -> Value:
    return concat([part.unsqueeze(0) for part in parts], 0)


def _layer(cell: str, x: Value, states: list[Value], both: list[Parameters], lengths: Value | None) -> list[Value]:
    """One layer's output, `[steps, batch, directions * hidden]`, and its last states."""
    of_input, of_hidden, *biases = map(_stacked, zip(*both, strict=True))
    operands = of_input, of_hidden, concat(biases, 1) if biases else None, lengths, *states
    y, *last = ops("recurrent", x, *operands, cell=cell, bidirectional=len(both) == 2)
    return [y.movedim(1, 2).reshape([*x.shape[:2], y.shape[1] * y.shape[3]]), *last]


def _projected_layer(x: Value, first: list[Value], both: list[Parameters], lengths: Value | None) -> list[Value]:
    """An LSTM whose hidden state is projected, which the builder's is not."""
    runs = []
    for direction, (of_input, of_hidden, *biases, projection) in enumerate(both):
        from_input, outputs = linear(x, of_input, *biases[:1]), {}
        states = [state.select(0, direction) for state in first]
        for step in range(x.shape[0])[:: -1 if direction else 1]:
            hidden, memory = _step(
                "lstm", from_input.select(0, step), linear(states[0], of_hidden, *biases[1:]), states
            )
            following = [linear(hidden, projection), memory]
            if lengths is not None:
                following = [where(lengths.unsqueeze(1) > step, *pair) for pair in zip(following, states, strict=True)]
            states, outputs[step] = following, following[0]
        runs.append([_stacked([outputs[step] for step in sorted(outputs)]), *states])
    sequences, *last = zip(*runs, strict=True)
    return [concat(sequences, 2), *map(_stacked, last)]


def _layers(
    cell: str,
    x: Value,
    lengths: Value | None,
    state: Value | list[Value],
    parameters: Parameters,
    has_biases: bool,
    count: int,
    ratio: float,
    is_training: bool,
    is_bidirectional: bool,
) -> list[Value]:
    first, directions = state if isinstance(state, list) else [state], 1 + is_bidirectional
    dtype, each = common_type(x, *first, *parameters), len(parameters) // max(count * directions, 1)
    require_floats(x, "a recurrent layer")
    require(x.shape[0], "Expected sequence length to be larger than 0 in RNN")
    require(all(h.shape[:2] == (count * directions, x.shape[1]) for h in first), "the first states have the wrong size")
    is_projected = cell == "lstm" and each % 2 == 1
    is_whole = count > 0 and len(parameters) == count * directions * (2 + 2 * has_biases + is_projected)
    require(is_whole, "got an incorrect number of RNN parameters")
    groups: list[Parameters] = [
        [w.to(dtype) for w in parameters[at : at + each]] for at in range(0, len(parameters), each)
    ]
    run, x, last = _projected_layer if is_projected else partial(_layer, cell), x.to(dtype), []
    for start in range(0, count * directions, directions):
        x = dropped(x, ratio) if start and is_training else x
        states = [h.slice(0, start, start + directions).to(dtype) for h in first]
        x, *states = run(x, states, groups[start : start + directions], lengths)
        last.append(states)
    return [x, *(concat(states, 0) for states in zip(*last, strict=True))]


def _over_padded(cell: str, x: Value, *arguments: Any) -> tuple[Value, ...]:
    *settings, is_batch_first = arguments
    require(x.ndim == 3, f"a recurrent layer's input must have 3 dimensions, got {x.ndim}")
    y, *states = _layers(cell, x.movedim(int(is_batch_first), 0), None, *settings)
    return y.movedim(0, int(is_batch_first)), *states


def _over_packed(cell: str, rows: Value, batch_sizes: Value, *settings: Any) -> tuple[Value, ...]:
    x, lengths = pad_packed_sequence(rows, batch_sizes, False, 0, 0)
    y, *states = _layers(cell, x, lengths, *settings)
    return pack_padded_sequence(y, lengths, False)[0], *states


for _cell_name, _name in {"tanh": "rnn_tanh", "relu": "rnn_relu", "gru": "gru", "lstm": "lstm"}.items():
    rule(f"{_name}_cell", is_checked=False)(partial(_cell, _cell_name))
    rule(f"{_name}.input", is_checked=False)(partial(_over_padded, _cell_name))
    rule(f"{_name}.data", is_checked=False)(partial(_over_packed, _cell_name))


def _descending(counts: Value) -> tuple[list[int], list[int]]:
    """Sequences' lengths and, for each step, how many reach it; or the other way round."""
    elements = known(counts, "the lengths of packed sequences")
    with tracer().paused():
        given: list[int] = elements.reshape(-1).tolist()
    require(given and min(given) > 0, "Length of all samples has to be greater than 0")
    problem = "`lengths` array must be sorted in decreasing order when `enforce_sorted` is True"
    require(all(before >= after for before, after in pairwise(given)), problem)
    return given, [sum(count > at for count in given) for at in range(given[0])]


@rule("_pack_padded_sequence", is_checked=False)
def pack_padded_sequence(x: Value, lengths: Value, is_batch_first: bool) -> tuple[Value, Value]:
    x, (given, sizes) = x.movedim(int(is_batch_first), 0), _descending(lengths)
    steps, batch, *rest = x.shape
    require(len(given) == batch and len(sizes) <= steps, f"lengths {given} do not fit {batch} rows of {steps} steps")
    picks = constant([step * batch + row for step, size in enumerate(sizes) for row in range(size)], torch.int64)
    return op("gather", x.reshape([steps * batch, *rest]), picks, axis=0), constant(sizes, torch.int64)


@rule("_pad_packed_sequence", is_checked=False)
def pad_packed_sequence(
    rows: Value, batch_sizes: Value, is_batch_first: bool, padding: float, steps: int
) -> tuple[Value, Value]:
    (sizes, lengths), filler = _descending(batch_sizes), rows.shape[0]
    require(sum(sizes) == filler, f"batch sizes {sizes} do not fit {filler} packed rows")
    require(not 0 < steps < len(sizes), f"Expected total_length to be at least {len(sizes)}, but got {steps}")
    sizes += [0] * (steps - len(sizes))
    spans = zip(accumulate(sizes, initial=0), sizes, strict=False)
    picks = [[start + row if row < size else filler for row in range(len(lengths))] for start, size in spans]
    rows = concat([rows, full([1, *rows.shape[1:]], padding, rows.dtype)], 0)
    padded = op("gather", rows, constant(picks, torch.int64), axis=0)
    return padded.movedim(0, int(is_batch_first)), constant(lengths, torch.int64)
