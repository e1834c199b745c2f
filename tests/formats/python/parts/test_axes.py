"""A part's free axes follow from the sizes in its calls."""

import sympy

from freezecli.formats.python.parts.axes import RunShapes, free_axes_of

BATCH, HEIGHT = sympy.symbols("batch height")


def labels(*runs):
    return {name: {axis: str(size) for axis, size in axes.items()} for name, axes in free_axes_of(runs).items()}


def test_an_axis_takes_the_name_of_the_one_that_it_follows_and_a_multiple_stays_one():
    found = labels(
        RunShapes([{"x": (2, 3, 4), "skip": (2, 8)}]),
        RunShapes([{"x": (3, 3, 4), "skip": (3, 8)}], BATCH),
        RunShapes([{"x": (2, 3, 8), "skip": (2, 16)}], HEIGHT),
    )

    assert found == {"x": {0: "batch", 2: "height"}, "skip": {0: "batch", 1: "2*height"}}


def test_axes_that_change_within_a_run_are_free_and_their_sum_is_known():
    calls = [{"new": (5,), "past": (0,), "mask": (5,)}, {"new": (1,), "past": (5,), "mask": (6,)}]
    calls.append({"new": (1,), "past": (6,), "mask": (7,)})

    found = labels(RunShapes(calls))

    assert found == {"new": {0: "new_dim0"}, "past": {0: "past_dim0"}, "mask": {0: "new_dim0 + past_dim0"}}
