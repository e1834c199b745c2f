"""A model file's code as text, with the name of a lexer for it."""

import textwrap
from typing import Any

import onnx
import onnx_ir as ir

from freezecli.base.errors import UsageError
from freezecli.core.model import Source
from freezecli.formats.exported.graph.nodes import scope_of
from freezecli.formats.exported.outline import outlined_code
from freezecli.formats.exported.source import ExportedSource
from freezecli.formats.onnx.functions.selection import Selection
from freezecli.formats.onnx.translating.sizes import localize_sizes
from freezecli.formats.torchscript import _torch
from freezecli.formats.torchscript.source import ScriptSource
from freezecli.recipe.schema import Recipe


def code_of(source: Source, recipe: Recipe) -> tuple[str, str]:
    if isinstance(source, ExportedSource):
        selection = Selection(recipe.functions, source.module_classes(), source.path)
        module = source.program().module
        localize_sizes(module.graph, lambda node: selection.within(scope_of(node)))
        return outlined_code(module, selection.within), "python"
    if isinstance(source, ScriptSource):
        return _script_code(source, recipe), "python"
    return _onnx_code(source, recipe), "c"


def _script_code(source: ScriptSource, recipe: Recipe) -> str:
    """Each distinct class once; with --functions, the top module and the selected ones."""
    selection = Selection(recipe.functions, source.module_classes(), source.path)
    classes: dict[str, None] = {}
    for path, holder in source.root.modules():
        if not path or not recipe.functions or path in selection.families:
            methods = "".join(method.code for method in _torch.methods(holder.handle).values())
            classes[f"class {holder.class_name.rpartition('.')[2]}:\n{textwrap.indent(methods or 'pass', '  ')}"] = None
    return "\n".join(classes)


def _onnx_code(source: Any, recipe: Recipe) -> str:
    """The graph and its functions, with the weights left out."""
    model = source.load()
    names = {rule.module for rule in recipe.functions}
    if unknown := names - {function.name for function in model.functions.values()}:
        hint = "Leave out --functions to see all its code."
        raise UsageError(f"{source.path} has no function '{min(unknown)}'", hint)
    for name in list(model.graph.initializers):
        del model.graph.initializers[name]
    graph = ir.to_proto(model.graph)
    graph.ClearField("value_info")
    functions = [ir.to_proto(each) for each in model.functions.values() if not names or each.name in names]
    return "\n\n".join(onnx.printer.to_text(part) for part in [graph, *functions])
