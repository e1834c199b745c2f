"""A branch that the input decides becomes `cond`, with both arms recorded."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import fx

from freezecli.base.errors import UnsupportedError
from freezecli.formats.exported import _torch
from freezecli.formats.exported.graph.nodes import LINE, is_scalar, operator_name
from freezecli.formats.torchscript.lift import bodies, growing, numbers, values
from freezecli.formats.torchscript.lift.assertions import has_assertions
from freezecli.formats.torchscript.lift.builder import Builder, Region, aten
from freezecli.formats.torchscript.lift.values import CannotLift, fake_of, is_tensor, number_type

Arm = Callable[[], list[Any]]
# Operators that are safe to run although their arm is not taken.
HARMLESS = {
    *("aten::sym_size", "add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "gt", "ge"),
    *("and_", "or_", "sym_not", "sym_min", "sym_max", "sym_float"),
}


class ArmsDisagree(UnsupportedError):
    """Of a branch on a count, such as that of the boxes found. Its arm for none at all can be given up."""

    def __init__(self, message: str, hint: str, place: str) -> None:
        super().__init__(message, hint)
        self.place = place


@dataclass(frozen=True)
class Site:
    """Where a branch or loop stands in the code."""

    line: str
    is_models_own: bool
    explain: Callable[[str], Exception]

    @property
    def metadata(self) -> dict[str, Any]:
        return {LINE: self.line, "ours": not self.is_models_own}


def branch(builder: Builder, world: values.World, condition: fx.Node, arms: tuple[Arm, Arm], site: Site) -> list[Any]:
    before = world.contents()
    regions, outcomes = [], []
    for index, arm in enumerate(arms):
        try:
            with builder.inside() as region:
                outcomes.append((arm(), world.contents()))
            regions.append(region)
        except values.Raised as error:
            world.restore(before)
            return assertion(builder, condition, arms, index, error.requirement)
        world.restore(before)
    is_harmless = all(map(_is_harmless, regions))
    if is_harmless and all(number_type(a) is number_type(b) is bool for _, a, b in values.differences(*outcomes)):
        results, contents = _logical(builder, world, condition, arms)
    else:
        results, contents = _Merge(builder, regions, site).run(condition, *outcomes)
    if conflict := next((each for each in contents if isinstance(each, values.Conflict)), None):
        raise conflict.error
    world.restore(contents)
    return list(results)


def assertion(
    builder: Builder, condition: fx.Node, arms: tuple[Arm, Arm], raising: int, text: str, *, is_assumed: bool = False
) -> list[Any]:
    """Record a branch with an arm that raises: assert that the other is taken, and run that.

    The text goes into the file, so it must not quote the code.
    """
    builder.require(numbers.negation(builder, condition) if raising == 0 else condition, text, is_assumed=is_assumed)
    return arms[1 - raising]()


def _is_harmless(region: Region) -> bool:
    for node in region.calls():
        divides_by_constant = operator_name(node) in ("mod", "floordiv") and type(node.args[1]) is int
        if not (is_scalar(node) and (operator_name(node) in HARMLESS or divides_by_constant)):
            return False
    return True


def _logical(builder: Builder, world: values.World, condition: fx.Node, arms: tuple[Arm, Arm]) -> Any:
    """Record a branch as logic, which can still tell torch about sizes. `a and b` is a branch in TorchScript."""
    before = world.contents()
    merged = (arms[0](), world.contents())
    world.restore(before)
    for path, if_true, if_false in list(values.differences(merged, (arms[1](), world.contents()))):
        if if_true is True:
            value = numbers.either(builder, condition, if_false)
        elif if_false is False:
            value = numbers.both(builder, condition, if_true)
        else:
            otherwise = numbers.both(builder, numbers.negation(builder, condition), if_false)
            value = numbers.either(builder, numbers.both(builder, condition, if_true), otherwise)
        merged = values.replaced(merged, path, value)
    return merged


class _Merge:
    def __init__(self, builder: Builder, regions: list[Region], site: Site) -> None:
        self._builder = builder
        self._regions = regions
        self._site = site

    def run(self, condition: fx.Node, if_true: Any, if_false: Any) -> Any:
        builder = self._builder
        if_true, if_false = self._with_lists_gathered(*self._with_blanks_filled(if_true, if_false))
        merged, varying = if_true, []
        for path, ours, theirs in values.differences(if_true, if_false):
            if (number_type(ours), number_type(theirs)) == (bool, bool) and {ours, theirs} == {True, False}:
                merged = values.replaced(merged, path, condition if ours else numbers.negation(builder, condition))
            elif _are_compatible(ours, theirs):
                varying.append((path, ours, theirs))
            else:
                merged = values.replaced(merged, path, self._conflict(ours, theirs))
        written = bodies.written_operands(self._regions)
        pairs = [(ours, theirs) for _, ours, theirs in varying] + [(node, node) for node in written]
        if not pairs and any(has_assertions(region.module) for region in self._regions):
            self._record(condition, [(True, True)])  # `cond` needs a result
        results = self._record(condition, pairs) if pairs else []
        for (path, ours, theirs), result in zip(varying, results, strict=False):
            merged = values.replaced(merged, path, result if is_tensor(ours) else builder.number_in(result))
            for origin in (ours, theirs):
                builder.may_share_memory(result, origin)
        for node, result in zip(written, results[len(varying) :], strict=True):
            builder.call(aten.copy_.default, node, result)
        return merged

    def _conflict(self, ours: Any, theirs: Any) -> values.Conflict:
        for each in (ours, theirs):
            if isinstance(each, values.Conflict):
                return each
        disagreement = f"{values.describe(ours)} in one arm and {values.describe(theirs)} in the other"
        return values.Conflict(self._site.explain(f"a branch that depends on the input gives {disagreement}"))

    def _with_blanks_filled(self, *outcomes: Any) -> list[Any]:
        """Fill the variables that an early `return` leaves unset in one arm. `cond` needs a value, though unread."""
        filled = list(outcomes)
        for path, *pair in values.differences(*outcomes):
            for index in (0, 1):
                if pair[index] is values.Uninitialized:
                    with self._builder.inside(self._regions[index]):
                        blank = values.map_leaves(pair[1 - index], lambda _, leaf: self._blank(leaf))
                    filled[index] = values.replaced(filled[index], path, blank)
        return filled

    def _with_lists_gathered(self, *outcomes: Any) -> list[Any]:
        """A list that is longer after one arm than after the other becomes one tensor in both."""
        gathered = list(outcomes)
        for path, *pair in values.differences(*outcomes):
            for index in (0, 1) if growing.can_grow(*pair) else ():
                # Elements of several shapes do not stack, which matters only if something reads the list.
                with contextlib.suppress(CannotLift), self._builder.inside(self._regions[index]):
                    items = growing.gathered(self._builder, pair[index], like=pair[1 - index])
                    gathered[index] = values.replaced(gathered[index], path, items)
        return gathered

    def _blank(self, like: Any) -> Any:
        if not isinstance(like, fx.Node) or like.graph not in [region.module.graph for region in self._regions]:
            return like
        if kind := number_type(like):
            return kind()
        fake = fake_of(like)
        sizes = [1 if size is None else size for size in map(self._builder.find_size, fake.shape)]
        return self._builder.call(aten.zeros.default, sizes, dtype=fake.dtype, device=fake.device)

    def _record(self, condition: fx.Node, pairs: list[tuple[Any, Any]]) -> list[fx.Node]:
        builder = self._builder
        results = []
        for region, returned in zip(self._regions, zip(*pairs, strict=True), strict=True):
            with builder.inside(region):
                results.append([bodies.as_result(builder, value) for value in returned])
        operands = bodies.operands_of(self._regions)
        arms = []
        for region, nodes, name in zip(self._regions, results, ("true_graph", "false_graph"), strict=True):
            body = bodies.finish(builder, region, bodies.placeholders_for(region, operands), nodes)
            arms.append(bodies.attach(builder, body, name))
        fakes = tuple(bodies.fresh_like(builder, fake_of(a), fake_of(b)) for a, b in zip(*results, strict=True))
        node = builder.record(_torch.COND, (condition, *arms, tuple(operands)), {}, fakes)
        node.meta["custom"] = node.meta.get("custom", {}) | self._site.metadata
        return list(builder.unpacked(node))


def _are_compatible(ours: Any, theirs: Any) -> bool:
    if is_tensor(ours) and is_tensor(theirs):
        first, second = fake_of(ours), fake_of(theirs)
        return bool((first.dtype, first.dim(), first.device) == (second.dtype, second.dim(), second.device))
    return number_type(ours) is not None and number_type(ours) is number_type(theirs)


def check_no_conflict(value: Any) -> None:
    for _, leaf in values.leaves(value):
        if isinstance(leaf, values.Conflict):
            raise leaf.error
        if leaf is values.Uninitialized:
            raise CannotLift("a variable is read before it is set")
