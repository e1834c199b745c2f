"""One run of torch.export, with all that goes on around it."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from freezecli.formats.python.recording import _torch
from freezecli.formats.python.recording.assertions import checks_recorded, name_checks
from freezecli.formats.python.recording.conditions import settle_conditions
from freezecli.formats.python.recording.decisions import Decisions
from freezecli.formats.python.recording.numbers import spell_out_rounding, symbolic_builtins
from freezecli.formats.python.recording.operators import Operators


class Recorder:
    def __init__(self, symbolic_scopes: dict[int, dict[str, Any]], *, frees_truncations: bool) -> None:
        """`symbolic_scopes` are the globals in which `len`, `int` and `float` keep a size free."""
        self._symbolic_scopes = symbolic_scopes
        self._operators = Operators(frees_truncations=frees_truncations)
        self.decisions = Decisions(self._operators)

    @contextlib.contextmanager
    def around(self, module: nn.Module) -> Iterator[None]:
        forward = module.forward

        @functools.wraps(forward)
        def watched(*args: Any, **kwargs: Any) -> Any:
            with (
                self.decisions.noted(),
                checks_recorded(self._operators),
                symbolic_builtins(self._symbolic_scopes.values()),
            ):
                return forward(*args, **kwargs)

        module.forward = watched
        with self._operators.handled(), _torch.without_solving():
            yield

    def finish(self, program: ExportedProgram, *, for_onnx: bool) -> None:
        settle_conditions(program, self.decisions.made, for_onnx=for_onnx)
        name_checks(program.graph_module)
        spell_out_rounding(program.graph_module)
