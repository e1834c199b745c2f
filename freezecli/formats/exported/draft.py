"""A program under the pass pipeline."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.passes.infra.pass_base import PassResult

from freezecli.base.errors import UsageError
from freezecli.core.model import Observation, Runner, Sample
from freezecli.formats.exported import checks, running
from freezecli.formats.exported.editor import ProgramEditor
from freezecli.formats.exported.graph import fetch, replace
from freezecli.formats.exported.passes import PASSES
from freezecli.formats.exported.program import Program
from freezecli.formats.exported.weights import store, weight_nodes, weights_of
from freezecli.passes.passes import SHARED_PASSES
from freezecli.passes.runner import check_options
from freezecli.recipe.schema import PassStep


class ProgramDraft:
    def __init__(self, program: Program, device: torch.device) -> None:
        self.program = program
        self.device = device
        self._signature = checks.signature(program.module)
        self._findings: list[str] = []
        self._is_checked = False
        self._ran_custom_pass = False

    def apply(self, step: PassStep, custom: Callable[..., Any] | None) -> int:
        if rewrite := SHARED_PASSES.get(step.name):
            return self._edit(step, rewrite)
        function = custom or PASSES[step.name]
        check_options(step, function)
        module = self.program.module
        if custom:
            module.recompile()
        before = checks.snapshot(module)
        result = function(module, **step.options)
        replacement = result.graph_module if isinstance(result, PassResult) else result
        if isinstance(replacement, fx.GraphModule):
            self._adopt(replacement)
        elif not isinstance(result, int | None):
            message = f"pass '{step.name}' returned a {type(result).__name__}"
            raise UsageError(message, "A pass returns nothing, a count, an fx.GraphModule or a PassResult.")
        if not custom and not result:
            return 0
        self._is_checked, self._ran_custom_pass = False, self._ran_custom_pass or bool(custom)
        after = checks.snapshot(self.program.module)
        changed = checks.changed_nodes(before, after)
        self._findings += checks.refresh_metadata(self.program.module, checks.retyped_nodes(before, changed))
        self._read_each_weight_once()
        if isinstance(result, int) and not isinstance(result, bool):
            return result
        return sum(node.op != "output" for node in changed) + max(len(before) - len(after), 0)

    def _edit(self, step: PassStep, rewrite: Callable[..., int]) -> int:
        """An editor keeps the metadata up to date itself."""
        check_options(step, rewrite)
        editor = ProgramEditor(self.program.module)
        changed = rewrite(editor, **step.options)
        editor.finish()
        self._is_checked = False
        return changed

    def _adopt(self, module: fx.GraphModule) -> None:
        """A new module has only the attributes that its graph reads; preserved weights must come along."""
        old = self.program.module
        if module is old:
            return
        for new_input, old_input in zip(
            module.graph.find_nodes(op="placeholder"), self.program.placeholders, strict=False
        ):
            new_input.meta["val"] = old_input.meta["val"]
        read = {node.target for node in module.graph.find_nodes(op="get_attr")}
        weights = {target: weight for target, weight in weights_of(old).items() if weight.live or target in read}
        module.meta.update(old.meta | {"weights": weights})
        for target in weights.keys() - read:
            store(module, target, fetch(old, target))
        self.program.module = module

    def _read_each_weight_once(self) -> None:
        first: dict[Any, fx.Node] = {}
        for node in weight_nodes(self.program.module):
            if first.setdefault(node.target, node) is not node:
                replace(node, first[node.target])

    def problems(self) -> list[str]:
        if self._is_checked:
            return []
        problems = [*checks.structural_problems(self.program.module, recompile=self._ran_custom_pass), *self._findings]
        self._findings, self._is_checked, self._ran_custom_pass = [], True, False
        signature = checks.signature(self.program.module)
        for side, old, new in zip(("inputs", "outputs"), self._signature, signature, strict=True):
            if old != new:
                problems.append(f"the signature changed: the {side} were {', '.join(old)} and are {', '.join(new)}")
        self._signature = signature
        return problems

    def runner(self) -> Runner:
        return running.ProgramRunner(self.program, self.device)

    def has_branches(self) -> bool:
        return bool(running.control_flow_nodes(self.program.module))

    def observe(self, calls: Sequence[tuple[str, Sample]], *, outputs: bool) -> Observation:
        return running.observe(self.program, self.device, [sample for _, sample in calls], outputs=outputs)


def program_of(draft: object) -> Program:
    assert isinstance(draft, ProgramDraft)
    return draft.program
