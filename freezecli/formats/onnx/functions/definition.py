"""Write one function for a group of calls, and put a call node in the place of each."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from freezecli.base.names import unused
from freezecli.formats.onnx.copying import Copier, constant_node
from freezecli.formats.onnx.functions.bodies import Body, Place
from freezecli.formats.onnx.tidy import attribute_key


class Definition:
    """What all calls agree on goes into the body. What differs becomes an input or an attribute."""

    def __init__(self, bodies: Sequence[Body], own_values: Sequence[Mapping[str, ir.Attr]]) -> None:
        """`own_values` are, for each call, the module's attributes that the recipe asks to attach."""
        self._bodies = bodies
        self._own_values = own_values
        self._template = template = bodies[0]
        # One row per call. A column is what the calls have at one place, and equal columns are one input.
        reads = dict(zip(template.reads, zip(*(body.reads.values() for body in bodies), strict=True), strict=True))
        self._inputs = self._name_inputs(list(dict.fromkeys(reads.values())))
        self._input_at = {place: self._inputs[column] for place, column in reads.items()}
        self._attributes: dict[str, Sequence[ir.Attr]] = {}
        self._attribute_at: dict[Place, str] = {}
        self._find_attributes()
        leaving = [
            index for index in range(len(template.produced)) if any(b.leaves_by(b.produced[index]) for b in bodies)
        ]
        self._outputs = sorted(leaving, key=lambda index: _first(b.result_position(b.produced[index]) for b in bodies))

    def function(self, domain: str, name: str, opset_imports: Mapping[str, int]) -> ir.Function:
        constants: list[ir.Node] = []

        def setting(place: Place, attribute: ir.Attr) -> ir.Attr:
            reference = self._attribute_at.get(place)
            return ir.RefAttr(attribute.name, reference, attribute.type) if reference else attribute

        def supply(node: ir.Node, index: int) -> ir.Value:
            if (node, index) in self._input_at:
                return self._input_at[node, index]
            constants.append(constant_node(setting((node, index), self._template.settings[node, index])))
            constants[-1].outputs[0].name = constants[-1].name = self._attribute_at.get((node, index), "constant")
            return constants[-1].outputs[0]

        copier = Copier(supply, lambda node, attribute: setting((node, attribute.name), attribute))
        nodes = [copier.node(node) for node in self._template.nodes]
        outputs = [copier.values[self._template.produced[index]] for index in self._outputs]
        inputs = list(self._inputs.values())
        for position, value in enumerate(outputs):
            value.name = unused(f"output_{position}" if len(outputs) > 1 else "output", [each.name for each in inputs])
        graph = ir.Graph(inputs, outputs, nodes=constants + nodes, name=name)
        graph.opset_imports.update(
            {"": opset_imports[""]} | {n.domain: opset_imports[n.domain] for n in graph.all_nodes()}
        )
        declared = {key: each for values in self._own_values for key, each in values.items()}
        declared |= {key: column[0] for key, column in self._attributes.items()}
        return ir.Function(
            domain, name, graph=graph, attributes=[ir.Attr(key, each.type, None) for key, each in declared.items()]
        )

    def call_node(self, row: int, function: ir.Function) -> dict[ir.Value, ir.Value]:
        """Put in the call for one body. Returns the value that takes the place of each of the body's results."""
        body = self._bodies[row]
        attributes = [ir.Attr(name, column[row].type, column[row].value) for name, column in self._attributes.items()]
        results = [body.produced[index] for index in self._outputs]
        node = ir.Node(
            function.domain,
            function.name,
            [column[row] for column in self._inputs],
            [*self._own_values[row].values(), *attributes],
            outputs=[ir.Value(name=old.name, type=old.type, shape=old.shape) for old in results],
            name=body.call.module.path,
        )
        node.meta["calls"] = body.call.scope[:-1]
        body.call.graph.insert_after(body.nodes[-1], node)
        for old, new in zip(results, node.outputs, strict=True):
            new.meta.update(old.meta)
        return dict(zip(results, node.outputs, strict=True))

    def _name_inputs(self, columns: list[tuple[ir.Value, ...]]) -> dict[tuple[ir.Value, ...], ir.Value]:
        """Arguments of `forward` in its order, then other activations, then weights."""

        def argument(column: tuple[ir.Value, ...]) -> tuple[Any, str | None]:
            found = (body.argument(value) for body, value in zip(self._bodies, column, strict=True))
            return next(filter(None, found), (math.inf, None))

        def is_weight(column: tuple[ir.Value, ...]) -> bool:
            return argument(column)[0] == math.inf and all(value.is_initializer() for value in column)

        inputs: dict[tuple[ir.Value, ...], ir.Value] = {}
        for column in sorted(columns, key=lambda column: (is_weight(column), argument(column)[0])):
            name = self._weight_name(column) if is_weight(column) else argument(column)[1] or "input"
            inputs[column] = ir.Value(name=unused(name, [each.name for each in inputs.values()]), type=column[0].type)
        return inputs

    def _weight_name(self, column: tuple[ir.Value, ...]) -> str:
        """The name as seen from inside the module."""
        pairs = [
            (body.call.module.path + ".", str(value.name)) for body, value in zip(self._bodies, column, strict=True)
        ]
        return next((name.removeprefix(prefix) for prefix, name in pairs if name.startswith(prefix)), pairs[0][1])

    def _find_attributes(self) -> None:
        names: dict[Hashable, str] = {}
        taken = {name for values in self._own_values for name in values}
        columns = zip(*(body.settings.values() for body in self._bodies), strict=True)
        for place, column in zip(self._template.settings, columns, strict=True):
            keys = tuple(map(attribute_key, column))
            if len(set(keys)) == 1:
                continue
            node, where = place
            if keys not in names:
                names[keys] = unused(
                    where if isinstance(where, str) else f"{node.op_type.lower()}_input_{where}", taken
                )
                taken.add(names[keys])
                self._attributes[names[keys]] = column
            self._attribute_at[place] = names[keys]


def _first(positions: Any) -> float:
    return next((position for position in positions if position is not None), math.inf)
