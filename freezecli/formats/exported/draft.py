"""An exported program as the draft of a job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.fx.passes.infra.pass_base import PassResult

from freezecli.base.archives import as_text
from freezecli.base.mapping import release_pages
from freezecli.core.model import FreeAxes, Runner, Sample
from freezecli.core.raw_pictures import RawPicture
from freezecli.core.steps import Condition, LoadedPass, Observation, Written
from freezecli.formats.exported import running
from freezecli.formats.exported.conditions import gathering
from freezecli.formats.exported.files._torch import save_program
from freezecli.formats.exported.graph.nodes import fetch, replace
from freezecli.formats.exported.graph.weights import store, weight_nodes, weights_of
from freezecli.formats.exported.passes import checks
from freezecli.formats.exported.passes.editor import ProgramEditor
from freezecli.formats.exported.passes.removal import remove_dead_code
from freezecli.formats.exported.program import Program, to_exported
from freezecli.formats.exported.raw_pictures import take_raw
from freezecli.formats.exported.safeguards import remove_assertions
from freezecli.formats.exported.source import summarize
from freezecli.recipe.pass_table import Level


@dataclass
class ProgramDraft:
    program: Program
    device: torch.device
    extra_files: Mapping[str, bytes]
    editable: Sequence[str] = ()
    free_axes: FreeAxes = field(default_factory=dict)  # for the names in conditions
    is_frozen: bool = False
    level: Level = Level.PROGRAM

    def __post_init__(self) -> None:
        self._signature = checks.signature(self.program.module)
        self._findings: list[str] = []
        self._is_checked = False
        self._ran_custom_pass = False
        self._unchecked_conditions: list[Condition] | None = None

    def apply(self, loaded: LoadedPass) -> int:
        if loaded.takes_editor:
            return self._edit(loaded)
        module = self.program.module
        if loaded.is_custom:
            module.recompile()
            self._ran_custom_pass = True
        before = checks.snapshot(module)
        result = loaded.function(module)
        if isinstance(result, PassResult):
            result = result.graph_module
        if isinstance(result, fx.GraphModule):
            self._adopt(result)
        elif not isinstance(result, int | None):
            raise loaded.cannot_return(result, "nothing, a count, an fx.GraphModule or a PassResult")
        if not loaded.is_custom and not result:
            return 0
        self._is_checked = False
        after = checks.snapshot(self.program.module)
        changed = checks.changed_nodes(before, after)
        self._findings += checks.refresh_metadata(self.program.module, checks.retyped_nodes(before, changed))
        self._read_each_weight_once()
        if type(result) is int:
            return result
        return sum(node.op != "output" for node in changed) + max(len(before) - len(after), 0)

    def _edit(self, loaded: LoadedPass) -> int:
        """Run a pass through an editor, which keeps the metadata up to date itself."""
        editor = ProgramEditor(self.program.module)
        changed: int = loaded.function(editor)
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

    def remove_checks(self) -> None:
        self._unchecked_conditions = gathering.listed(self.program, self.free_axes)
        remove_assertions(self.program)
        remove_dead_code(self.program.module)

    def take_raw(self, picture: RawPicture) -> None:
        take_raw(self.program, picture)
        axes = self.free_axes.get(picture.name, {})
        self.free_axes = self.free_axes | {picture.name: {picture.raw_axes[axis]: axes[axis] for axis in axes}}

    def runner(self) -> Runner:
        return running.ProgramRunner(self.program, self.device)

    def has_branches(self) -> bool:
        return bool(running.control_flow_nodes(self.program.module))

    def observe(self, calls: Sequence[tuple[str, Sample]], *, outputs: bool) -> Observation:
        return running.observe(self.program, self.device, [sample for _, sample in calls], outputs=outputs)

    def write(self, path: Path) -> Written:
        exported = to_exported(self.program)
        # Given a path, torch would name the folder inside the archive after it, and the bytes would depend on -o.
        with path.open("wb") as file:
            save_program(exported, file, as_text(self.extra_files))
        release_pages()
        parameters = []
        if not self.is_frozen:
            parameters = [name for name, value in exported.named_parameters() if value.is_floating_point()]
        variables = gathering.variables_of(self.program, self.free_axes)
        return Written(
            path,
            summarize(exported),
            editable=self.editable,
            conditions=self._unchecked_conditions or gathering.listed(self.program, self.free_axes),
            turning_points=gathering.turning_points(self.program.module, variables),
            parameters=parameters,
            input_names=self.program.input_names,
        )
