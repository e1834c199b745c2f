import pytest
import torch

from freezecli.verify.compare import Tolerance, compare

NAN, INF = float("nan"), float("inf")


def passes(expected, actual, **tolerance):
    return (
        compare("output", torch.as_tensor(expected), torch.as_tensor(actual), Tolerance(**tolerance), "").severity <= 1
    )


@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
def test_the_tolerance_follows_the_outputs_magnitude(scale):
    expected = torch.tensor([0.0, 1.0, 2.0, 3.0]) * scale

    assert passes(expected, expected + 1e-5 * scale)
    assert not passes(expected, expected + 1e-3 * scale)


@pytest.mark.parametrize("large", [[1e12], [-1e9] * 50])
def test_a_huge_logit_or_many_mask_values_do_not_hide_the_rest(large):
    assert not passes([*large, 1.0, 2.0], [*large, 1.01, 2.0])


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        ([1.0, NAN], [NAN, 1.0]),
        ([1.0], [NAN]),
        ([INF], [-INF]),
        ([INF], [3e38]),
        ([[1.0]], [1.0]),
        ([1], [1.0]),
        ([10**9], [10**9 + 1]),
        ([True], [False]),
        ([0.0, 0.0], [0.0, 1e-20]),
        ([1 + 1j], [1 + 1.1j]),
    ],
)
def test_what_never_passes(expected, actual):
    assert not passes(expected, actual)


def test_equal_special_values_and_empty_outputs_pass():
    assert passes([NAN, INF, -INF, 1.0], [NAN, INF, -INF, 1.0])
    assert passes([], [])


def test_the_user_sets_the_tolerance():
    assert passes([1.0, 2.0], [1.01, 2.0], rtol=0.02)
    assert not passes([1.0, 2.0], [1.000001, 2.0], rtol=0, atol=0)
