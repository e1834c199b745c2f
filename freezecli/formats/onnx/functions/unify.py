"""Sort the calls of one family into the fewest variants that are right."""

from collections.abc import Sequence

import onnx_ir as ir

from freezecli.formats.onnx.copying import Copier, with_nested
from freezecli.formats.onnx.functions.bodies import Body
from freezecli.formats.onnx.functions.scopes import Call


def variants(calls: Sequence[Call]) -> list[list[Body]]:
    """Groups of calls that can share a definition, the largest first."""
    bodies = _with_shared_work_moved_out([Body(call, call.nodes) for call in calls])
    groups: dict[object, list[list[Body]]] = {}
    # A call that is given one value twice can use the definition of a call that is given two, so those come first.
    for body in sorted(bodies, key=lambda body: -len(set(body.reads.values()))):
        candidates = groups.setdefault(body.signature, [])
        group = next((group for group in candidates if _reads_alike(group[0], body)), None)
        if group:
            group.append(body)
        else:
            candidates.append([body])
    order = {body: index for index, body in enumerate(bodies)}
    found = [sorted(group, key=order.__getitem__) for candidates in groups.values() for group in candidates]
    return sorted(found, key=lambda group: (-len(group), order[group[0]]))


def _reads_alike(first: Body, other: Body) -> bool:
    """Weights aside, `other` reads one value wherever `first` does, and they are the same arguments of `forward`."""
    counterparts: dict[ir.Value, ir.Value] = {}
    for ours, theirs in zip(first.reads.values(), other.reads.values(), strict=True):
        arguments = first.argument(ours), other.argument(theirs)
        if None not in arguments and arguments[0] != arguments[1]:
            return False
        if not ours.is_initializer() and counterparts.setdefault(ours, theirs) is not theirs:
            return False
    return True


def _with_shared_work_moved_out(bodies: list[Body]) -> list[Body]:
    """Move out of a call what later calls reuse, such as a first layer's mask, if the calls are then alike."""
    signatures = {body.signature for body in bodies}
    if len(signatures) == 1:
        return bodies
    owners = {node: body for body in bodies for node in with_nested(body.nodes)}
    result = []
    for body in bodies:
        shared = [
            value
            for value in body.produced
            if body.stays_in(value) and any(owners.get(user, body) is not body for user in value.consumers())
        ]
        moved = _needed_for(shared, body, stop_at=[])
        results = [value for node in body.nodes if node not in moved for value in node.outputs]
        staying = _needed_for(results, body, stop_at=shared)
        smaller = Body(body.call, [node for node in body.nodes if node in staying]) if moved else body
        if smaller.signature in signatures - {body.signature}:
            _move_out([node for node in body.nodes if node in moved], staying, body.call)
            body = Body(body.call, smaller.nodes)
        result.append(body)
    return result


def _needed_for(values: list[ir.Value], body: Body, stop_at: list[ir.Value]) -> set[ir.Node]:
    wanted: set[ir.Value | None] = set(values)
    nodes = set()
    for node in reversed(body.nodes):
        if wanted.intersection(node.outputs).difference(stop_at):
            nodes.add(node)
            wanted.update(value for each in with_nested([node]) for value in each.inputs)
    return nodes


def _move_out(nodes: list[ir.Node], staying: set[ir.Node], call: Call) -> None:
    """Hand nodes to the call's caller. What the rest of the call needs too, such as a size, is computed twice."""
    copier = Copier(lambda node, position: node.inputs[position])  # type: ignore[arg-type, return-value]
    for node in nodes:
        if node in staying:
            copy = copier.node(node)
            call.graph.insert_after(node, copy)
            node = copy
        for each in with_nested([node]):
            for position, value in enumerate(each.inputs):
                if value in copier.values:
                    each.replace_input_with(position, copier.values[value])
            each.meta.setdefault("calls", ())
        node.meta["calls"] = call.scope[:-1]
