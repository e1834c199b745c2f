"""Write one function for a group of calls, and put a call node in the place of each."""

import math
from collections.abc import Hashable, Mapping, Sequence

import onnx_ir as ir

from freezecli.base.names import unused
from freezecli.formats.onnx.copying import Copier, constant_node
from freezecli.formats.onnx.functions.bodies import Argument, Body, Place
from freezecli.formats.onnx.tidy import attribute_key

# What each of the calls reads at one place. Equal columns are one input.
Column = tuple[ir.Value, ...]


class Definition:
    """One function for several calls. What all agree on is its body; what differs becomes an input or an attribute."""

    def __init__(self, bodies: Sequence[Body], own_values: Mapping[str, Mapping[str, ir.Attr]]) -> None:
        """Compare the calls. `own_values` has, by module path, the attributes that the recipe asks to attach."""
        self.bodies = bodies
        self._own_values = [own_values.get(body.call.module.path, {}) for body in bodies]
        self._template = template = bodies[0]
        columns = zip(*(body.reads.values() for body in bodies), strict=True)
        reads = dict(zip(template.reads, columns, strict=True))
        self._inputs = self._name_inputs(list(dict.fromkeys(reads.values())))
        self._input_at = {place: self._inputs[column] for place, column in reads.items()}
        self._attributes: dict[str, Sequence[ir.Attr]] = {}
        self._attribute_at: dict[Place, str] = {}
        self._find_attributes()
        leaving = filter(self._is_result, range(len(template.produced)))
        self._outputs = sorted(leaving, key=self._result_position)

    def function(self, domain: str, name: str, opset_imports: Mapping[str, int]) -> ir.Function:
        constants: list[ir.Node] = []

        def setting(place: Place, attribute: ir.Attr) -> ir.Attr:
            reference = self._attribute_at.get(place)
            return ir.RefAttr(attribute.name, reference, attribute.type) if reference else attribute

        def supply(node: ir.Node, index: int) -> ir.Value:
            if (node, index) in self._input_at:
                return self._input_at[node, index]
            constant = constant_node(setting((node, index), self._template.settings[node, index]))
            constant.outputs[0].name = constant.name = self._attribute_at.get((node, index), "constant")
            constants.append(constant)
            return constant.outputs[0]

        copier = Copier(supply, lambda node, attribute: setting((node, attribute.name), attribute))
        nodes = [copier.node(node) for node in self._template.nodes]
        outputs = [copier.values[self._template.produced[index]] for index in self._outputs]
        inputs = list(self._inputs.values())
        for position, value in enumerate(outputs):
            value.name = unused(f"output_{position}" if len(outputs) > 1 else "output", [each.name for each in inputs])
        graph = ir.Graph(inputs, outputs, nodes=constants + nodes, name=name)
        for used in ["", *(node.domain for node in graph.all_nodes())]:
            graph.opset_imports[used] = opset_imports[used]
        declared = {key: each for values in self._own_values for key, each in values.items()}
        declared |= {key: column[0] for key, column in self._attributes.items()}
        attributes = [ir.Attr(key, each.type, None) for key, each in declared.items()]
        return ir.Function(domain, name, graph=graph, attributes=attributes)

    def call_node(self, row: int, function: ir.Function) -> dict[ir.Value, ir.Value]:
        """Put in the call for one body. Returns the value that takes the place of each of the body's results."""
        body = self.bodies[row]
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

    def _is_result(self, index: int) -> bool:
        return any(body.leaves_by(body.produced[index]) for body in self.bodies)

    def _result_position(self, index: int) -> float:
        positions = (body.result_position(body.produced[index]) for body in self.bodies)
        return next((position for position in positions if position is not None), math.inf)

    def _name_inputs(self, columns: list[Column]) -> dict[Column, ir.Value]:
        """Make the function's inputs: arguments of `forward` in its order, then other activations, then weights."""
        arguments = {column: argument for column in columns if (argument := self._argument(column))}
        others = [column for column in columns if column not in arguments]
        weights = [column for column in others if all(value.is_initializer() for value in column)]
        in_order = sorted(arguments, key=lambda column: arguments[column].position)
        names = {column: arguments[column].name or "input" for column in in_order}
        names |= {column: "input" for column in others if column not in weights}
        names |= {column: self._weight_name(column) for column in weights}
        inputs: dict[Column, ir.Value] = {}
        for column, name in names.items():
            inputs[column] = ir.Value(name=unused(name, [each.name for each in inputs.values()]), type=column[0].type)
        return inputs

    def _argument(self, column: Column) -> Argument | None:
        found = (body.argument(value) for body, value in zip(self.bodies, column, strict=True))
        return next(filter(None, found), None)

    def _weight_name(self, column: Column) -> str:
        """A weight's name as seen from inside the module."""
        for body, value in zip(self.bodies, column, strict=True):
            prefix = body.call.module.path + "."
            if str(value.name).startswith(prefix):
                return str(value.name).removeprefix(prefix)
        return str(column[0].name)

    def _find_attributes(self) -> None:
        names: dict[Hashable, str] = {}
        taken = {name for values in self._own_values for name in values}
        columns = zip(*(body.settings.values() for body in self.bodies), strict=True)
        for place, column in zip(self._template.settings, columns, strict=True):
            keys = tuple(map(attribute_key, column))
            if len(set(keys)) == 1:
                continue
            node, where = place
            if keys not in names:
                name = where if isinstance(where, str) else f"{node.op_type.lower()}_input_{where}"
                names[keys] = unused(name, taken)
                taken.add(names[keys])
                self._attributes[names[keys]] = column
            self._attribute_at[place] = names[keys]
