"""A loop whose number of turns depends on the input becomes `while_loop`.

The body is recorded until it is clear what it changes: values that are carried from turn to turn, tensors that it
writes in place, and lists that it appends to. The last recording is the one that is kept.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from freezecli.formats.exported import _torch
from freezecli.formats.torchscript.lift import bodies, growing, numbers, values
from freezecli.formats.torchscript.lift.branches import Site
from freezecli.formats.torchscript.lift.builder import Builder, Region, aten
from freezecli.formats.torchscript.lift.values import CannotLift, fake_of, is_tensor, number_type

# TorchScript writes `while` as a loop of this many turns.
ENDLESS = 2**63 - 1
Body = Callable[[Any, list[Any]], tuple[Any, list[Any]]]


@dataclass
class _Turn:
    """One recording of the body."""

    region: Region
    counter: fx.Node
    inputs: dict[values.Path, fx.Node]
    goes_on: Any
    state: Any


@dataclass
class Loop:
    builder: Builder
    world: values.World
    body: Body
    site: Site
    # The state is (carried values, the world's contents). Places in it are paths.
    _initial: Any = None
    _carried: dict[values.Path, torch.Tensor] = field(default_factory=dict)
    # The lists that gain one tensor in each of a known number of turns, which fills a buffer of a fixed size.
    # Any other list that changes is carried as one tensor, which grows.
    _appended: dict[values.Path, Any] = field(default_factory=dict)
    _fills_lists: bool = True

    def run(self, start: int, turns: Any, goes_on: Any, carried: list[Any]) -> list[Any]:
        self._initial = (carried, self.world.contents())
        self._fills_lists = turns != ENDLESS
        try:
            turn = self._settled_turn()
        except growing.ReadWhileFilled:
            if not self._appended:
                raise  # the list is an outer loop's
            self._fills_lists, self._appended = False, {}
            turn = self._settled_turn()
        results, contents = self._record_loop(turn, start, turns, goes_on)
        self.world.restore(contents)
        return list(results)

    def _settled_turn(self) -> _Turn:
        turn, knew_writes = self._record_turn(), False
        # A first recording may rely on the value of a tensor that the body later overwrites.
        while self._learn_from(turn) or (turn.region.written and not knew_writes):
            turn, knew_writes = self._record_turn(), True
        return turn

    def _record_turn(self) -> _Turn:
        builder, state = self.builder, self._initial
        with builder.inside() as region:
            counter = region.placeholder(self._fake_scalar(torch.int64))
            inputs = {
                path: region.placeholder(bodies.fresh_fake(builder, fake)) for path, fake in self._carried.items()
            }
            index = builder.number_in(counter)
            _torch.assume(fake_of(index) >= 0)
            for path, node in inputs.items():
                value = node if is_tensor(values.value_at(state, path)) else builder.number_in(node)
                state = values.replaced(state, path, value)
            for path in self._appended:
                state = values.replaced(state, path, [*values.value_at(state, path), values.Appended(None)])
            self.world.restore(state[1])
            goes_on, results = self.body(index, state[0])
            final = (results, self.world.contents())
            for path in [path[:-2] for path in inputs if path[-1] == "stacked"]:
                items, before = values.value_at(final, path), values.value_at(state, path)
                final = values.replaced(final, path, growing.gathered(builder, items, like=before))
        self.world.restore(self._initial[1])
        return _Turn(region, counter, inputs, goes_on, final)

    def _learn_from(self, turn: _Turn) -> bool:
        """Note what the body changes. Returns whether the recording showed anything new."""
        learnt = False
        for path, old, new in values.differences(self._initial, turn.state):
            if old is values.Uninitialized or new is values.Uninitialized:
                learnt |= self._learn_blank(path, old, new)
            elif isinstance(old, list | dict):
                learnt |= self._learn_append(path, old, new)
            else:
                learnt |= self._learn_carried(path, old, new)
        return learnt

    def _learn_blank(self, path: values.Path, old: Any, new: Any) -> bool:
        """Give a first value to a variable that has none until a `return` inside the loop sets it."""
        if old is not values.Uninitialized:
            return False
        if not (is_tensor(new) or number_type(new)):
            raise CannotLift(f"a loop that depends on the input returns {values.describe(new)} early")
        kind = number_type(new)
        self._initial = values.replaced(self._initial, path, kind() if kind else self._zeros([], fake_of(new)))
        return True

    def _learn_append(self, path: values.Path, old: Any, new: Any) -> bool:
        is_new = path not in self._appended
        # Once a list is known to grow, the body finds one `Appended` at its end.
        marks = 0 if is_new else 1
        added = new[len(old) + marks :] if isinstance(old, list) else []
        is_in_world = path[0] == 1 and len(path) == 2
        gains_one = len(added) == 1 and is_tensor(added[0]) and not any(values.differences(old, new[: len(old)]))
        if self._fills_lists and is_in_world and gains_one:
            self._appended[path] = added[0]
            return is_new
        if not is_new:
            raise growing.ReadWhileFilled
        if not growing.can_grow(old, new):
            raise CannotLift(
                "a loop that depends on the input may change the length only of a list of tensors or numbers"
            )
        [items] = growing.gathered(self.builder, old, like=new)
        self._initial = values.replaced(self._initial, path, [items])
        self._carried = {place: fake for place, fake in self._carried.items() if place[: len(path)] != path}
        self._carried[(*path, 0, "stacked")] = bodies.fresh_fake(self.builder, items.stacked)  # type: ignore[arg-type]
        return True

    def _learn_carried(self, path: values.Path, old: Any, new: Any) -> bool:
        problem = f"a loop that depends on the input turns {values.describe(old)} into {values.describe(new)}"
        if (kind := number_type(old)) and kind is number_type(new):
            is_new = path not in self._carried
            self._carried.setdefault(path, fake_of(self.builder.tensor_of(kind())))
            return is_new
        if not (is_tensor(old) and is_tensor(new)):
            raise CannotLift(problem)
        before, after = self._carried.get(path, fake_of(old)), fake_of(new)
        if (before.dtype, before.dim()) != (after.dtype, after.dim()):
            raise CannotLift(problem)
        sizes = zip(fake_of(old).shape, before.shape, after.shape, strict=True)
        grows = any(_torch.is_known(first == now) and not _torch.is_known(now == then) for first, now, then in sizes)
        is_new = path not in self._carried or grows
        self._carried[path] = bodies.fresh_like(self.builder, before, after) if grows else before
        return is_new

    def _record_loop(self, turn: _Turn, start: int, turns: Any, goes_on: Any) -> Any:
        builder, region = self.builder, turn.region
        buffers = [self._buffer(item, start, turns) for item in self._appended.values()]
        written = bodies.written_operands([region])
        with builder.inside(region):
            filling = [region.placeholder(bodies.fresh_fake(builder, each)) for each in buffers]
            inputs = [turn.counter, region.placeholder(self._fake_scalar(torch.bool)), *turn.inputs.values(), *filling]
            results = [*self._next_turn(turn, turns), *(values.value_at(turn.state, path) for path in turn.inputs)]
            for buffer, item in zip(filling, self._appended.values(), strict=True):
                results.append(self._filled(buffer, item, turn.counter, start))
            results = [bodies.as_result(builder, each) for each in results + written]
        operands = [node for node in region.captures if node not in written]
        inputs += bodies.placeholders_for(region, written + operands)
        origins = [values.value_at(self._initial, path) for path in turn.inputs]
        is_entered = numbers.both(builder, goes_on, builder.call(operator.lt, start, turns))
        initial = [start, is_entered, *origins, *buffers, *written]
        condition = self._condition(inputs)
        body = bodies.attach(builder, bodies.finish(builder, region, inputs, results), "body_graph")
        fakes = tuple(bodies.fresh_fake(builder, each) for each in inputs[: len(initial)])
        carried = tuple(map(self._copied, initial))
        node = builder.record(_torch.WHILE_LOOP, (condition, body, carried, tuple(operands)), {}, fakes)
        node.meta["custom"] = node.meta.get("custom", {}) | self.site.metadata
        return self._final_state(turn, builder.unpacked(node), written, start)

    def _final_state(self, turn: _Turn, results: list[fx.Node], written: list[fx.Node], start: int) -> Any:
        builder, state = self.builder, self._initial
        remaining = iter(results[2:])
        for path, placeholder in turn.inputs.items():
            result, origin = next(remaining), values.value_at(state, path)
            state = values.replaced(state, path, result if is_tensor(origin) else builder.number_in(result))
            builder.may_share_memory(result, origin)
            if turn.region.writes_to(placeholder):
                builder.spoil(origin)
        for path in self._appended:
            stacked = next(remaining)
            if turn.goes_on is not True:
                count = builder.call(operator.sub, builder.number_in(results[0]), start)
                _torch.assume(fake_of(count) >= 0)
                stacked = builder.call(aten.slice.Tensor, stacked, 0, 0, count)
            state = values.replaced(state, path, [*values.value_at(state, path), values.Appended(stacked)])
        for node in written:
            builder.call(aten.copy_.default, node, next(remaining))
        return state

    def _next_turn(self, turn: _Turn, turns: Any) -> list[Any]:
        builder = self.builder
        counter = builder.call(aten.add.Tensor, turn.counter, 1)
        goes_on = builder.tensor_of(turn.goes_on)
        if turns != ENDLESS:
            goes_on = builder.call(aten.logical_and.default, goes_on, builder.call(aten.lt.Scalar, counter, turns))
        return [counter, goes_on]

    def _condition(self, inputs: list[fx.Node]) -> fx.Node:
        """Make the loop's condition. The body works out whether to go on, so this only hands that flag back."""
        with self.builder.inside() as region:
            placeholders = [region.placeholder(node.meta["val"]) for node in inputs]
            flag = self.builder.call(aten.clone.default, placeholders[1])
        region.module.graph.output(flag)
        region.module.recompile()
        return bodies.attach(self.builder, region.module, "condition_graph")

    def _copied(self, value: Any) -> Any:
        """Copy a carried value: `while_loop` wants tensors that share no memory and have the body's strides."""
        if not is_tensor(value):
            return self.builder.tensor_of(value)
        return self.builder.call(aten.clone.default, value, memory_format=torch.contiguous_format)

    def _buffer(self, item: fx.Node, start: int, turns: Any) -> fx.Node:
        count = self.builder.call(torch.sym_max, self.builder.call(operator.sub, turns, start), 0)
        return self._zeros([count], fake_of(item))

    def _zeros(self, leading: list[Any], like: torch.Tensor) -> fx.Node:
        sizes = [self.builder.find_size(size) for size in like.shape]
        if None in sizes:
            raise CannotLift("a loop that depends on the input makes a tensor whose size is not known before it starts")
        zeros: fx.Node = self.builder.call(aten.zeros.default, leading + sizes, dtype=like.dtype, device=like.device)
        return zeros

    def _filled(self, buffer: fx.Node, item: fx.Node, counter: fx.Node, start: int) -> Any:
        call = self.builder.call
        position = call(aten.unsqueeze.default, call(aten.sub.Tensor, counter, start), 0)
        return call(aten.index_put.default, buffer, [position], call(aten.unsqueeze.default, item, 0))

    def _fake_scalar(self, dtype: torch.dtype) -> torch.Tensor:
        with _torch.faking(self.builder.mode):
            return torch.empty((), dtype=dtype)
