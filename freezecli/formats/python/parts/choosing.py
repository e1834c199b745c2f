"""--part for a model of a library: some of the parts that it has anyway, or submodules of its one file."""

import dataclasses
from collections.abc import Mapping, Sequence

from freezecli.base.errors import UsageError
from freezecli.base.names import did_you_mean
from freezecli.core.model import Runner
from freezecli.formats.python.capture import Blueprint
from freezecli.formats.python.eager import EagerRunner
from freezecli.formats.python.parts.cutting import CPU, Cut, Whole, cut_named


def only_parts(blueprints: Sequence[Blueprint], names: Sequence[str]) -> list[Blueprint]:
    if blueprints[0].pipeline is None:
        return _submodules(blueprints[0], names)
    whole = blueprints[0].pipeline
    known = [blueprint.part for blueprint in blueprints]
    for name in names:
        if name not in known:
            hint = f"{did_you_mean(name, known)}Its parts: {', '.join(known)}."
            raise UsageError(f"--part: {blueprints[0].name} has no part '{name}'", hint)
    left_eager = [blueprint for blueprint in blueprints if blueprint.part not in names]

    def chained(runners: Mapping[str, Runner]) -> Runner:
        eager = {blueprint.part: EagerRunner(blueprint.load(), CPU) for blueprint in left_eager}
        return whole.chained({**eager, **runners})

    pipeline = dataclasses.replace(whole, chained=chained)
    return [dataclasses.replace(blueprint, pipeline=pipeline) for blueprint in blueprints if blueprint.part in names]


def _submodules(whole: Blueprint, paths: Sequence[str]) -> list[Blueprint]:
    cuts, pipeline = cut_named(Whole(whole.name, whole.load, whole.hints), paths)

    def blueprint_of(cut: Cut) -> Blueprint:
        return Blueprint(
            whole.name,
            whole.files,
            lambda: cut.take(whole.load()),
            cut.hints,
            part=cut.name,
            pipeline=pipeline,
            warnings=[*whole.warnings, *cut.warnings],
            spare_axes=whole.spare_axes,
            weight_file=whole.weight_file,
        )

    return list(map(blueprint_of, cuts))
