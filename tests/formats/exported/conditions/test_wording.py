"""A condition's plain wording means what its formula does."""

import random

import pytest

from freezecli.formats.exported.conditions import formulas
from freezecli.formats.exported.conditions.wording import worded


def parsed(text):
    return formulas.parse(text, lambda name: name)


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("(width - 1) // 32 + 1 != 1", "width >= 33"),
        ("width - 32 * (width // 32) == 0", "width is a multiple of 32"),
        ("(length + 240) // 320 - 1 > 1", "length >= 720"),
        ("height // 14 * (width // 14) > 1", "height // 14 * (width // 14) > 1"),
    ],
)
def test_wording(text, plain):
    assert worded(parsed(text), is_on_axes=True) == plain


@pytest.mark.parametrize("seed", range(20))
def test_the_least_size_behind_a_chain_of_strided_layers(seed):
    chance = random.Random(seed)
    size = "length"
    for _ in range(chance.randint(1, 6)):
        size = f"({size} - {chance.randint(1, 400)}) // {chance.randint(2, 160)} + 1"
    formula = parsed(f"{size} {chance.choice(['>', '>='])} {chance.randint(2, 9)}")

    least = int(worded(formula, is_on_axes=True).removeprefix("length >= "))

    assert formulas.holds(formula, {"length": least})
    assert not formulas.holds(formula, {"length": least - 1})
