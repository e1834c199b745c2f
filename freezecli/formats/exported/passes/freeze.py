"""Make a program's weights constants, except those that are preserved or written."""

from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path

import torch
from torch import fx

from freezecli.base.errors import UnsupportedError
from freezecli.base.names import is_within, join, module_label
from freezecli.formats.exported.graph.aliasing import Aliases
from freezecli.formats.exported.graph.nodes import (
    all_calls,
    arguments_of,
    fetch,
    insert_call,
    module_path,
    operator_name,
    scope_of,
)
from freezecli.formats.exported.graph.weights import remove_weight, weight_nodes, weight_of, weights_of
from freezecli.formats.exported.program import Program
from freezecli.passes import preserve
from freezecli.passes.effects import follows_training_mode, training_operator
from freezecli.passes.memory import overlap, storage_key, view_key
from freezecli.recipe.schema import Recipe
from freezecli.report.data import AttributeRecord

ONLY_TENSORS = "An exported program keeps tensors and `forward` only."


def refuse_training_mode(module: fx.GraphModule, source: Path) -> None:
    found: dict[str, str] = {}
    for node in all_calls(module):
        is_proof = any(follows_training_mode(call.cls.rpartition(".")[2]) for call in scope_of(node)[-1:])
        if is_proof and (description := training_operator(operator_name(node), arguments_of(node))):
            found.setdefault(description, module_path(node))
    if found:
        operators = ", ".join(f"{description} in {module_label(path)}" for description, path in found.items())
        hint = "Export it again in eval mode: torch.export.export(model.eval(), example_inputs)"
        raise UnsupportedError(f"{source} was exported in training mode: it has {operators}", hint)


def freeze_weights(program: Program, recipe: Recipe, source: Path) -> list[AttributeRecord]:
    module = program.module
    weights = weights_of(module)
    nodes = {str(node.target): node for node in weight_nodes(module)}
    records = _preserved(program, recipe, source)
    aliases = Aliases(module.graph)
    for target, node in nodes.items():
        if target not in records and (writers := aliases.writers(node)):
            reason = preserve.written_in_place(operator_name(writers[0]), join(module_path(writers[0]), "forward"))
            records[target] = AttributeRecord(weights[target].name, "kept", reason)
    live = set(records)
    read = {target for target, node in nodes.items() if node.users}
    merged = _merge_ties(module, nodes, records)
    _keep_overlapping(module, [target for target in nodes if target not in merged], records)
    for target, weight in weights.items():
        weight.live = target in records and target not in merged
        if not weight.live:
            weight.kind = "constant"
        elif weight.kind != "parameter":
            # An archive keeps memory shared only within the state dict, and only buffers may be written.
            weight.kind = "buffer"
        if merged.get(target) in live:
            reason = preserve.shares_memory(weights[merged[target]].name) + ", which is read in its place"
            records[target] = AttributeRecord(weight.name, "kept", reason)
        elif target not in records and target in read:
            records[target] = AttributeRecord(weight.name, "folded", preserve.FOLDED)
        elif target not in records:
            records[target] = AttributeRecord(weight.name, "removed", preserve.UNUSED)
    fates = [records[target] for target, weight in weights.items() if weight.named]
    for target in merged:
        module.graph.erase_node(nodes[target])
        remove_weight(module, target)
    return fates


def _preserved(program: Program, recipe: Recipe, source: Path) -> dict[str, AttributeRecord]:
    weights = {target: weight for target, weight in weights_of(program.module).items() if weight.named}
    names = ["forward", *filter(None, program.module_classes), *(weight.name for weight in weights.values())]
    reasons = preserve.resolve_patterns(recipe.preserve, names, source, ONLY_TENSORS)
    records = {}
    for target, weight in weights.items():
        reason = next((why for name, why in reasons.items() if is_within(weight.name, name)), None)
        if reason or (recipe.preserve_parameters and weight.kind != "constant"):
            records[target] = AttributeRecord(weight.name, "preserved", reason or preserve.ALL_PARAMETERS)
    return records


def _merge_ties(module: fx.GraphModule, nodes: dict[str, fx.Node], live: dict[str, AttributeRecord]) -> dict[str, str]:
    """Read each tied weight through one name, a preserved or written one if there is any."""
    first: dict[Hashable, str] = {}
    merged = {}
    for target in sorted(nodes, key=lambda target: target not in live):
        canonical = first.setdefault(view_key(fetch(module, target)), target)
        if canonical != target:
            nodes[target].replace_all_uses_with(nodes[canonical])
            if target not in live or live[target].fate != "preserved":
                merged[target] = canonical
    return merged


def _keep_overlapping(module: fx.GraphModule, targets: list[str], records: dict[str, AttributeRecord]) -> None:
    by_storage = defaultdict(list)
    for target in targets:
        by_storage[storage_key(fetch(module, target))].append(target)
    pending = [target for target in targets if target in records]
    while pending:
        live = pending.pop()
        for other in by_storage[storage_key(fetch(module, live))]:
            if other not in records and overlap(fetch(module, live), fetch(module, other)):
                reason = preserve.shares_memory(records[live].name)
                records[other] = AttributeRecord(weights_of(module)[other].name, "kept", reason)
                pending.append(other)


def copy_returned_constants(module: fx.GraphModule) -> None:
    """Hand the caller a copy of any result that is a constant or a view of one, which it could overwrite."""
    aliases = Aliases(module.graph)
    output = module.graph.output_node()
    for result in output.all_input_nodes:
        weights = [weight_of(module, member) for member in aliases.group(result)]
        if any(weight and not weight.live for weight in weights):
            with module.graph.inserting_before(output):
                copied = insert_call(result, torch.ops.aten.clone.default, (result,), result.meta["val"])
            output.replace_input_with(result, copied)
