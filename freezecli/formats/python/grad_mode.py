"""Note in a captured program which calls the model makes with gradients switched off.

torch.export would move each such region into a graph of its own, and drops one that only writes in place. It does not
record `inference_mode` at all.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from unittest import mock

import torch
from torch import fx, nn

from freezecli.formats.exported import _torch
from freezecli.formats.exported.graph.nodes import graph_modules
from freezecli.formats.exported.passes.gradients import note_grad_mode


@contextlib.contextmanager
def noting_grad_mode(module: nn.Module) -> Iterator[None]:
    """Around a capture. Grad mode is on, so that each switch shows, but the model takes its path for inference."""
    for parameter in module.parameters():
        if not nn.parameter.is_lazy(parameter):
            parameter.requires_grad_(False)
    with (
        torch.enable_grad(),
        _torch.handling_grad_switches(_replace_switches_by_notes),
        mock.patch.object(torch, "is_grad_enabled", _answering_for_inference(torch.is_grad_enabled)),
        mock.patch.object(torch.inference_mode, "__enter__", _enter_as_grad_mode),
        mock.patch.object(torch.inference_mode, "__exit__", _exit_as_grad_mode),
    ):
        yield


def _replace_switches_by_notes(module: fx.GraphModule) -> None:
    for owner in graph_modules(module):
        is_enabled = True
        for node in list(owner.graph.nodes):
            if node.target is _torch.SET_GRAD_ENABLED:
                is_enabled = bool(node.args[0])
                owner.graph.erase_node(node)
            elif node.op == "call_function" and not is_enabled:
                note_grad_mode(node, is_enabled=False)
        owner.recompile()


def _answering_for_inference(is_grad_enabled: Callable[[], bool]) -> Callable[[], bool]:
    """The truth for torch, and for code that sets the mode again. Other code asks in order to choose a path."""

    def answer() -> bool:
        frame = inspect.currentframe()
        assert frame is not None and frame.f_back is not None
        caller = frame.f_back
        is_torch = caller.f_globals.get("__name__", "").partition(".")[0] == "torch"
        return is_grad_enabled() and (is_torch or "set_grad_enabled" in caller.f_code.co_names)

    return answer


def _enter_as_grad_mode(manager: torch.inference_mode) -> None:
    vars(manager)["switch"] = torch.set_grad_enabled(not manager.mode)


def _exit_as_grad_mode(manager: torch.inference_mode, *error: object) -> None:
    vars(manager).pop("switch").__exit__(*error)
