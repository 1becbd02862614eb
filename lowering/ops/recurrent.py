"""The layer that `nn.LSTM` becomes on the CPU, as one loop."""

from __future__ import annotations

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.graph import Node
from torch_disc.lowering.registry import lowers

LSTM = 2  # oneDNN's number for the kind


def _is_not_plain_inference(node: Node) -> str | None:
    if node.result[3] is not None:
        return "keeps a workspace for its backward, which only ATen can fill"
    is_plain = node.arguments["mode"] == LSTM and not node.arguments["batch_sizes"]
    return None if is_plain else "has a lowering only for an LSTM on unpacked sequences"


@lowers(torch.ops.aten.mkldnn_rnn_layer.default, widen=True, unless=_is_not_plain_inference)
def lstm_layer(
    x: Value, input_weight: Value, hidden_weight: Value, input_bias: Value, hidden_bias: Value,
    first_hidden: Value, first_cell: Value, *, reverse: bool, has_biases: bool,
) -> tuple[Value | None, ...]:  # fmt: skip
    (length, batch, _), width = x.shape, hidden_weight.shape[1]
    inputs = hlo.dot(x, input_weight, ([2], [1]))  # for all steps at once
    inputs = inputs + (input_bias + hidden_bias) if has_biases else inputs

    def step(i: Value, outputs: Value, hidden: Value, cell: Value) -> list[Value]:
        time = hlo.scalar(x.builder, length - 1, i.dtype) - i if reverse else i
        gates = hlo.squeeze(hlo.slice(inputs, 0, time, 1), [0]) + hlo.dot(hidden, hidden_weight, ([1], [1]))
        let_in, keep, new, let_out = (hlo.slice(gates, 1, n * width, width) for n in range(4))
        cell = hlo.logistic(keep) * cell + hlo.logistic(let_in) * hlo.tanh(new)
        hidden = hlo.logistic(let_out) * hlo.tanh(cell)
        return [hlo.update_slice(outputs, hlo.unsqueeze(hidden, 0), 0, time), hidden, cell]

    state = [hlo.reshape(first, (batch, width)) for first in (first_hidden, first_cell)]
    outputs, hidden, cell = hlo.for_loop(
        length, step, [hlo.full(x.builder, (length, batch, width), 0, x.dtype), *state]
    )
    return outputs, hlo.reshape(hidden, first_hidden.shape), hlo.reshape(cell, first_cell.shape), None
