"""A branch that the input decides becomes `cond`, with both arms recorded."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import fx

from freezecli.formats.exported import _torch
from freezecli.formats.exported.graph import is_scalar, operator_name
from freezecli.formats.torchscript.lift import bodies, numbers
from freezecli.formats.torchscript.lift.builder import Builder, Region, aten
from freezecli.formats.torchscript.lift.values import (
    CannotLift,
    Conflict,
    Raised,
    Uninitialized,
    World,
    describe,
    differences,
    fake_of,
    is_tensor,
    leaves,
    map_leaves,
    number_type,
    replaced,
)

Arm = Callable[[], list[Any]]
# Operators that are safe to run although their arm is not taken.
HARMLESS = {
    *("aten::sym_size", "add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "gt", "ge"),
    *("and_", "or_", "sym_not", "sym_min", "sym_max", "sym_float"),
}


@dataclass(frozen=True)
class Site:
    """Where a branch or loop stands in the code."""

    line: str
    is_models_own: bool
    explain: Callable[[str], Exception]

    @property
    def metadata(self) -> dict[str, Any]:
        return {"line": self.line, "ours": not self.is_models_own}


def branch(builder: Builder, world: World, condition: fx.Node, arms: tuple[Arm, Arm], site: Site) -> list[Any]:
    before = world.contents()
    regions, outcomes = [], []
    for index, arm in enumerate(arms):
        try:
            with builder.inside() as region:
                outcomes.append((arm(), world.contents()))
            regions.append(region)
        except Raised:
            world.restore(before)
            return assertion(builder, condition, arms, raising=index, line=site.line)
        world.restore(before)
    if all(map(_is_harmless, regions)) and all(
        number_type(a) is number_type(b) is bool for _, a, b in differences(*outcomes)
    ):
        results, contents = _logical(builder, world, condition, arms)
    else:
        results, contents = _Merge(builder, regions, site).run(condition, *outcomes)
    if conflict := next((each for each in contents if isinstance(each, Conflict)), None):
        raise conflict.error
    world.restore(contents)
    return list(results)


def assertion(builder: Builder, condition: fx.Node, arms: tuple[Arm, Arm], raising: int, line: str) -> list[Any]:
    """One arm raises, so the other is the only way on."""
    numbers.require(builder, numbers.negation(builder, condition) if raising == 0 else condition, line)
    return arms[1 - raising]()


def _is_harmless(region: Region) -> bool:
    calls = [node for node in region.module.graph.nodes if node.op == "call_function"]
    divides_by_constant = {
        node for node in calls if operator_name(node) in ("mod", "floordiv") and type(node.args[1]) is int
    }
    return all(is_scalar(node) and (operator_name(node) in HARMLESS or node in divides_by_constant) for node in calls)


def _logical(builder: Builder, world: World, condition: fx.Node, arms: tuple[Arm, Arm]) -> Any:
    """`a and b` is a branch in TorchScript. Kept as logic, it can still tell torch about sizes."""
    before = world.contents()
    merged = (arms[0](), world.contents())
    world.restore(before)
    for path, if_true, if_false in list(differences(merged, (arms[1](), world.contents()))):
        if if_true is True or if_false is False:
            value = (
                numbers.either(builder, condition, if_false)
                if if_true is True
                else numbers.both(builder, condition, if_true)
            )
        else:
            otherwise = numbers.both(builder, numbers.negation(builder, condition), if_false)
            value = numbers.either(builder, numbers.both(builder, condition, if_true), otherwise)
        merged = replaced(merged, path, value)
    return merged


class _Merge:
    def __init__(self, builder: Builder, regions: list[Region], site: Site) -> None:
        self._builder = builder
        self._regions = regions
        self._site = site

    def run(self, condition: fx.Node, if_true: Any, if_false: Any) -> Any:
        builder = self._builder
        if_true, if_false = self._with_blanks_filled(if_true, if_false)
        merged, varying = if_true, []
        for path, ours, theirs in differences(if_true, if_false):
            if (number_type(ours), number_type(theirs)) == (bool, bool) and {ours, theirs} == {True, False}:
                merged = replaced(merged, path, condition if ours else numbers.negation(builder, condition))
            elif _are_compatible(ours, theirs):
                varying.append((path, ours, theirs))
            else:
                merged = replaced(merged, path, self._conflict(ours, theirs))
        written = bodies.written_operands(self._regions)
        pairs = [(ours, theirs) for _, ours, theirs in varying] + [(node, node) for node in written]
        results = self._record(condition, pairs) if pairs else []
        for (path, ours, theirs), result in zip(varying, results, strict=False):
            merged = replaced(merged, path, result if is_tensor(ours) else builder.number_in(result))
            for origin in (ours, theirs):
                builder.may_share_memory(result, origin)
        for node, result in zip(written, results[len(varying) :], strict=True):
            builder.call(aten.copy_.default, node, result)
        return merged

    def _conflict(self, ours: Any, theirs: Any) -> Conflict:
        for each in (ours, theirs):
            if isinstance(each, Conflict):
                return each
        disagreement = f"{describe(ours)} in one arm and {describe(theirs)} in the other"
        return Conflict(self._site.explain(f"a branch that depends on the input gives {disagreement}"))

    def _with_blanks_filled(self, *outcomes: Any) -> list[Any]:
        """An early `return` leaves variables unset in one arm. Nothing reads them, but `cond` needs a value."""
        filled = list(outcomes)
        for path, *values in differences(*outcomes):
            for index in (0, 1):
                if values[index] is Uninitialized:
                    with self._builder.inside(self._regions[index]):
                        blank = map_leaves(values[1 - index], lambda _, leaf: self._blank(leaf))
                    filled[index] = replaced(filled[index], path, blank)
        return filled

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
        for region, values in zip(self._regions, zip(*pairs, strict=True), strict=True):
            with builder.inside(region):
                results.append([bodies.as_result(builder, value) for value in values])
        operands = bodies.operands_of(self._regions)
        arms = [
            bodies.attach(
                builder, bodies.finish(builder, region, bodies.placeholders_for(region, operands), nodes), name
            )
            for region, nodes, name in zip(self._regions, results, ("true_graph", "false_graph"), strict=True)
        ]
        fakes = tuple(bodies.fresh_like(builder, fake_of(a), fake_of(b)) for a, b in zip(*results, strict=True))
        node = builder.record(_torch.COND, (condition, *arms, tuple(operands)), {}, fakes)
        node.meta["custom"] = self._site.metadata
        return list(builder.unpacked(node))


def _are_compatible(ours: Any, theirs: Any) -> bool:
    if is_tensor(ours) and is_tensor(theirs):
        first, second = fake_of(ours), fake_of(theirs)
        return bool((first.dtype, first.dim(), first.device) == (second.dtype, second.dim(), second.device))
    return number_type(ours) is not None and number_type(ours) is number_type(theirs)


def check_no_conflict(value: Any) -> None:
    for _, leaf in leaves(value):
        if isinstance(leaf, Conflict):
            raise leaf.error
        if leaf is Uninitialized:
            raise CannotLift("a variable is read before it is set")
