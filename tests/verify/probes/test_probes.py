"""Probes show faults that the given inputs hide, and fail no right file."""

import pytest
import sympy
import torch
from torch import Tensor, nn

import freezecli
from freezecli import UsageError, VerificationError
from freezecli.core.model import ONNXRUNTIME, TORCH, Inputs
from freezecli.core.results import Results, fresh_copy
from freezecli.verify.compare import Tolerance
from freezecli.verify.inputs.samples import resized
from freezecli.verify.plan import plan_calls
from freezecli.verify.probes.explore import Scope
from freezecli.verify.verifier import Verifier
from tests.support import X, cli, rand, run_job, save

N = sympy.Symbol("n")
ROWS = rand(6, 4)
KEEP = torch.tensor([[1, 1, 1, 1], [1, 1, 1, 1]])


class Eager:
    """Runs a function, which gets a dictionary for its state first."""

    def __init__(self, function):
        self.function, self.state = function, {}

    def call(self, method, sample):
        return Results.of(self.function(self.state, *fresh_copy(sample, torch.device("cpu")).values()))


def verify(source, file, *inputs, free=False, **scope):
    sample = dict(zip("abc", inputs, strict=False))
    plan = plan_calls(Inputs([sample], {"a": {0: N}} if free else {}, "given"), {"forward": []}, ())
    verifier = Verifier(lambda: Eager(source), plan, (TORCH, ONNXRUNTIME), Scope(**scope))
    evidence = verifier.check(lambda: Eager(file), Tolerance())
    return verifier.conclude(evidence, None), evidence.warnings


def refuse():
    raise ValueError("refused")


@pytest.mark.parametrize(
    ("wrong", "call"),
    [
        (lambda x: len(x) == 1, "at n=1"),
        (lambda x: len(x) > 20, "at n=47"),
        (lambda x: not x.any(), "on zeros"),
        (lambda x: x.abs().max() > 1000, "times 10000"),
        (lambda x: 0 < x.abs().max() < 1e-3, "times 1e-06"),
    ],
)
def test_a_fault_that_only_a_probe_shows(wrong, call):
    verification, _ = verify(lambda _, x: x, lambda _, x: x + bool(wrong(x)), ROWS, free=True)

    assert verification.status == "failed" and call in verification.worst.call


@pytest.mark.parametrize(("relation", "size"), [(N > 100, 101), (N > 100, 100), (sympy.Eq(N % 13, 0), 13), (N < 4, 3)])
def test_both_sides_of_a_turning_point(relation, size):
    arguments = (lambda _, x: x, lambda _, x: x + (len(x) == size), ROWS)

    assert verify(*arguments, free=True)[0].status == "passed"
    assert verify(*arguments, free=True, turning_points=[relation])[0].status == "failed"


def test_where_a_condition_is_false_the_file_may_reject_but_not_err():
    even = {"free": True, "conditions": [sympy.Eq(N % 2, 0)]}

    verification, warnings = verify(lambda _, x: x, lambda _, x: refuse() if len(x) % 2 else x, ROWS, **even)

    assert (verification.status, verification.second_sizes, warnings) == ("passed", {"n": 12}, [])
    assert verify(lambda _, x: x, lambda _, x: x + len(x) % 2, ROWS, **even)[0].status == "failed"


def test_a_rejected_probe_is_a_warning_and_later_ones_still_run():
    def file(_, x):
        return refuse() if len(x) == 1 else x + (not x.any())

    verification, warnings = verify(lambda _, x: x, file, ROWS, free=True)

    assert "on zeros" in verification.worst.call and "rejects a call at n=1" in warnings[0]


@pytest.mark.parametrize("rejecting", ["source", "file"])
def test_a_probe_that_is_no_evidence_leaves_the_state_alone(rejecting):
    def counting(state, x):
        state["calls"] = state.get("calls", 0) + 1
        return x + state["calls"]

    def strict(state, x):
        result = counting(state, x)
        return result if len(x) > 1 else counting(state, x) + refuse()

    verification, _ = verify(*((strict, counting) if rejecting == "source" else (counting, strict)), ROWS, free=True)

    assert verification.status == "passed" and verification.probes["zeros"] == 1


MASKS = {
    "ones keep": (KEEP, lambda x, mask: x * mask, lambda mask: mask[0, 0] == 0),
    "true hides": (KEEP == 0, lambda x, mask: x.masked_fill(mask, 0), lambda mask: mask[0, 0]),
    "float": (KEEP.float(), lambda x, mask: (x + (1 - mask) * -1e9).softmax(1), lambda mask: mask[0, 0] < mask[0, 3]),
    "resampled": (
        KEEP,
        lambda x, mask: x * nn.functional.interpolate(mask[None].float(), 4)[0],
        lambda mask: mask[0, 0] == 0,
    ),
    "additive": (KEEP * 0.0, lambda x, mask: (x + mask).softmax(1), lambda mask: mask[0, 0] < -1e9),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_known_by_its_use_and_padded_on_the_left(name):
    given, apply, is_left_padded = MASKS[name]

    def file(_, x, mask):
        return apply(x, mask) + bool(is_left_padded(mask))

    assert "masks whose" in verify(lambda _, x, mask: apply(x, mask), file, X, given)[0].worst.call


def test_token_types_are_no_mask():
    def typed(_, x, types):
        return x + nn.functional.embedding(types, ROWS).sum(2)

    assert "masks" not in verify(typed, typed, X, KEEP)[0].probes


class Attends(nn.Module):
    def forward(self, x: Tensor, visible: Tensor, mask_token: Tensor):
        return x.masked_fill(visible == 0, 0.0) + x[0][mask_token]


def test_generated_masks_do_not_depend_on_names():
    inputs = ["x:2,40", "visible:2,40:int64", "mask_token:2,40:int64"]

    assert freezecli.freeze(save(Attends(), "script", []), inputs=inputs).verification.probes["masks"] == 2


def test_growing_draws_new_values_within_the_range():
    ids = torch.tensor([[5, 90, 7]])

    assert len(resized("x", ROWS, {0: 50}).unique()) == 200
    assert set(resized("ids", ids, {1: 99}).flatten().tolist()) < set(range(5, 91))


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(4, 4), function

    def forward(self, x):
        return self.function(x, self.linear(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda _, y: y.topk(3, 0)[1],
        lambda x, _: nn.functional.normalize(nn.functional.elu(x)),
        lambda _, y: (y - y.mean(0)) / y.std(0),
    ],
    ids=["ties", "approximated kernel", "zero by zero"],
)
def test_an_ambiguous_probe_fails_no_right_file(function):
    run_job("onnx", Applies(function), "trace", ROWS, free={0: "rows"}, unseen=[(rand(9, 4),)])


class Doubles(nn.Module):
    def forward(self, x: Tensor):
        while bool(x.abs().max() < 10):
            x = x * 2
        return x


class DoublesANumber(nn.Module):
    def forward(self, x: Tensor):
        size = float(x.abs().max())
        while size < 10:
            size *= 2
        return x * size


class DoublesInLength(nn.Module):
    def forward(self, x: Tensor):
        while bool(x.abs().sum() < 50):
            x = torch.cat([x, x])
        return x


@pytest.mark.parametrize("model", [Doubles, DoublesANumber, DoublesInLength])
def test_a_loop_that_zeros_would_never_end(model):
    assert "zeros" not in run_job("freeze", model(), "script", X).verification.probes


class SegmentSums(nn.Module):
    def forward(self, x: Tensor, lengths: Tensor):
        return torch.segment_reduce(x, "sum", lengths=lengths, unsafe=True)


def test_no_probe_sends_a_kernel_beyond_its_tensor():
    report = run_job("freeze", SegmentSums(), "trace", rand(6, 2), torch.tensor([1, 2, 3]))

    assert report.verification.probes["large"] == 2  # the two factors for floats, and no large integers


class Alignment(nn.Module):
    def forward(self, x: Tensor, labels: Tensor):
        return nn.functional.ctc_loss(x.log_softmax(-1), labels, torch.tensor([6, 6]), torch.tensor([3, 2]))


@pytest.mark.parametrize("labels", [[[1, 2, 3], [2, 1, -100]], [1, 2, 3, 2, 1]], ids=["padded", "joined"])
def test_no_probe_gives_a_label_that_is_no_class(labels):
    report = run_job("freeze", Alignment(), "trace", rand(6, 2, 4), torch.tensor(labels))

    assert report.verification.probes["large"] == 2  # the two factors for floats, and no large integers


@torch.library.custom_op("probes_test::roi_align", mutates_args=())
def namesake(x: Tensor) -> Tensor:
    return x.sin()


def test_a_namesake_of_a_guarded_kernel_keeps_its_probes():
    report = run_job("freeze", Applies(lambda _, x: namesake(x)), "trace", X)

    assert report.verification.probes["large"] == 2


def test_better_inputs_are_found_for_outputs_that_are_empty_or_nan():
    negative = -X.abs()

    assert verify(lambda _, x: x.log(), lambda _, x: x.log() + 1, negative)[0].status == "failed"
    assert verify(lambda _, x: x[x > 5], lambda _, x: x[x > 5] + 1, negative)[0].status == "failed"


def test_nothing_but_nan_is_not_verified():
    path = save(Applies(lambda _, y: y * float("nan")), "trace", [X])

    assert "empty or NaN" in freezecli.freeze(path).verification.reason
    with pytest.raises(VerificationError, match="require_verification"):
        freezecli.freeze(path, gates={"require_verification": True})


@pytest.mark.parametrize(
    "function",
    [lambda _, x: torch.bernoulli(x * 0 + 1e-9), lambda _, x: x + 1 if torch.rand(()) < 1e-9 else x],
    ids=["unlikely draw", "unlikely branch"],
)
def test_a_random_model_does_not_pass_by_luck(function):
    verification, _ = verify(function, function, X)

    assert (verification.status, verification.reason) == ("skipped", "the model is random by design")


def test_a_model_that_is_random_on_probes_only_does_not_fail_by_luck():
    def noisy(_, x):
        return x if x.any() else torch.rand_like(x)

    verification, _ = verify(noisy, lambda _, x: x if x.any() else 1 - torch.rand_like(x), X)

    assert (verification.status, verification.random_outputs) == ("passed", ["output"])


def test_diff_sees_a_difference_on_a_probe():
    save(nn.ReLU(), "trace", [X]).rename("a.pt")
    save(nn.Hardtanh(0, 50), "trace", [X]).rename("b.pt")

    assert "outputs DIFFERENT" in cli("diff", "a.pt", "b.pt").stdout


def test_diff_knows_a_random_onnx_file():
    freezecli.export_onnx(save(Applies(lambda x, y: (torch.rand_like(x), y)), "export", [X]))

    done = cli("diff", "model.onnx", "model.onnx")

    assert done.exit_code == 0 and "random by design" in done.stdout


class Picks(nn.Module):
    def forward(self, x, index):
        return x[index]


def test_recorded_inputs_that_make_the_source_fail_are_reported_with_its_error():
    path = save(Picks(), "export", [X, torch.tensor([7])])

    assert "out of bounds" in freezecli.freeze(path).verification.reason
    with pytest.raises(UsageError, match=r"fails on the inputs that it records.*out of bounds"):
        freezecli.export_onnx(path)
