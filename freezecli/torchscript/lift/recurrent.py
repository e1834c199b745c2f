"""The result shapes of recurrent layers. torch works them out by unrolling, which would fix the length."""

from typing import Any

import torch

from freezecli._torch import Operator
from freezecli.exported import _torch
from freezecli.torchscript.lift.builder import Builder, aten
from freezecli.torchscript.lift.values import fake_of

LAYERS = {aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input}


def call(builder: Builder, target: Operator, arguments: dict[str, Any]) -> Any:
    sequence, hidden = fake_of(arguments["input"]), arguments["hx"]
    states = [fake_of(each) for each in (hidden if isinstance(hidden, list) else [hidden])]
    first, second = sequence.shape[:2]
    features = states[0].shape[2] * (2 if arguments["bidirectional"] else 1)
    with _torch.faking(builder.mode):
        _torch.assume((first if arguments["batch_first"] else second) == states[0].shape[1])
        if arguments["batch_first"]:
            output: torch.Tensor = sequence.new_empty(second, first, features).transpose(0, 1)
        else:
            output = sequence.new_empty(first, second, features)
        value = (output, *(state.new_empty(state.shape) for state in states))
    builder.check_free_sizes(target.__name__.partition(".")[0])
    return builder.unpacked(builder.record(target, tuple(arguments.values()), {}, value))
