"""Operators that ONNX lacks. Each is exported with a free axis, and compared with eager at other sizes and values."""

import pytest
import torch
from torch import fft, linalg, nn, special
from torch.nn import functional

import freezecli
from freezecli import UnsupportedError
from freezecli.formats.onnx.operators import integers
from tests.support import Function, cli, rand, run_job, save

WINDOW = torch.hann_window(16)
SPECIAL_TOKENS = torch.tensor([0, 2, -1])


def real(result):
    return torch.view_as_real(result.resolve_conj())


def spectrum(x, **settings):
    return torch.stft(x, 16, return_complex=True, **settings)


def tied(x):
    return (x * 2).round()


def gram(x):
    return x @ x.mT + torch.eye(x.shape[-2], dtype=x.dtype)


def with_columns(x, mask, values):
    result = x.clone()
    result[:, mask] = values
    return result


# Functions of a (3, length) tensor.
OF_ROWS = {
    "chunk": lambda x: torch.cat([x, x, x], 1).chunk(3, 1)[1],
    "roll": lambda x: (x.roll(3, 1), x.roll((-1, x.shape[1] // 2), (0, 1)), x.roll(5)),
    "meshgrid": lambda x: torch.meshgrid(x[0], x[:, 0], indexing="xy"),
    "linspace": lambda x: x * torch.linspace(-1, 2, x.shape[1]),
    "linspace between sizes": lambda x: x * torch.linspace((1 - x.shape[1]) * 0.5, x.shape[1] * 0.5, x.shape[1]),
    "adaptive pooling": lambda x: (functional.adaptive_avg_pool1d(x, 4), functional.adaptive_max_pool1d(x, 5)),
    "stable sort": lambda x: tuple(tied(x).sort(dim=1, stable=True, descending=True)),
    "searchsorted": lambda x: torch.searchsorted(tied(x).sort()[0], tied(x), right=True),
    "median": lambda x: (x.median(), *x.median(1), *x.kthvalue(2, 1)),
    "quantile": lambda x: x.quantile(0.3, 1),
    "running values": lambda x: (tied(x).cumprod(1), *tied(x).cummax(1), x.logcumsumexp(1)),
    "cdist": lambda x: (torch.cdist(x.T, x.T + 1), torch.cdist(x.T, x.T.flip(1), p=1)),
    "isin": lambda x: torch.isin(tied(x).long(), SPECIAL_TOKENS),
    "scatter_reduce": lambda x: x[:, :2].scatter_reduce(1, (x > 0).long(), x, "amax", include_self=False),
    "take_along_dim": lambda x: (x.take_along_dim(x.argsort(1), 1), x.take_along_dim(x[:1].argsort(1)[:, :2], -1)),
    "a number by a mask of columns": lambda x: with_columns(x, x[0] > 0, 7.0),
    "values by a mask of columns": lambda x: with_columns(x, x[0] > 0, x[:, x[0] > 0] * 2),
    "masked_select": lambda x: x.masked_select(x > 0),
    "repeat_interleave": lambda x: x.repeat_interleave((x[0] > 0).long() + 1, 1),
    "fft": lambda x: real(fft.ifft(fft.fft(x) * torch.polar(x.abs(), x), norm="ortho")),
    "rfft": lambda x: fft.irfft(fft.rfft(x, n=12).conj() / (2 + 1j), n=9),
    "fft2": lambda x: fft.fftshift(fft.fft2(x).abs()),
    "complex": lambda x: real((torch.complex(x, x.flip(0)).exp() @ torch.complex(x, x).T).sum(0)),
    "gamma": lambda x: (x.abs().add(0.1).lgamma(), x.abs().add(0.1).digamma()),
    "bessel": lambda x: (special.i0(x), special.i1e(x), special.ndtri(x.sigmoid()), x.tanh().erfinv()),
    "inverse": lambda x: (linalg.inv(gram(x)), linalg.det(gram(x)), *linalg.slogdet(gram(x))),
    "solve": lambda x: linalg.solve(gram(x).flip(0), x),
    "cholesky": lambda x: linalg.solve_triangular(linalg.cholesky(gram(x)), x, upper=False),
}
# Functions of a (2, length) signal.
OF_SIGNALS = {
    "centred": lambda x: spectrum(x, hop_length=4, window=WINDOW).abs(),
    "two-sided": lambda x: real(spectrum(x, window=WINDOW, center=False, onesided=False, normalized=True)),
    "short window": lambda x: real(spectrum(x, hop_length=3, win_length=10, window=WINDOW[3:13])),
    "and back": lambda x: torch.istft(spectrum(x, window=WINDOW) * 1j, 16, window=WINDOW, length=x.shape[1]),
}
IN_FLOAT64 = {
    "convolution": lambda x: functional.conv1d(x[None], x[None, :, :2], padding=1),
    "pooling": lambda x: functional.avg_pool1d(x, 2),
    "activations": lambda x: (functional.gelu(x), functional.elu(x), functional.softplus(x), x.erf()),
    "angles": lambda x: (x.tan(), x.atan(), x.tanh().asin(), x.sinh()),
    "solve": OF_ROWS["solve"],
    "sinc": lambda x: (x * 1e6).sinc(),
    "nonzero": lambda x: x.relu().nonzero(),
}


class OfOne(Function):
    """Traced, since torch.export would fix the free axis of several."""

    def forward(self, x):
        return self.function(x)


def check(function, rows, lengths, dtype=torch.float32):
    example, *unseen = (rand(rows, length, seed=length).to(dtype) for length in lengths)
    run_job("onnx", OfOne(function), "trace", example, free={1: "length"}, unseen=[(each,) for each in unseen])


@pytest.mark.parametrize("name", OF_ROWS)
def test_an_operator_at_other_sizes(name):
    check(OF_ROWS[name], 3, [7, 4, 30])


@pytest.mark.parametrize("name", OF_SIGNALS)
def test_short_time_transforms(name):
    check(OF_SIGNALS[name], 2, [64, 33, 101])


@pytest.mark.parametrize("name", IN_FLOAT64)
def test_float64_where_onnxruntime_has_no_kernel(name):
    if torch.__version__ < "2.13" and name in ("convolution", "pooling"):
        pytest.skip("torch's own shape formulas put conditions on the length")
    check(IN_FLOAT64[name], 3, [7, 4], torch.float64)


UNUSUAL_CALLS = {
    "places of adaptive maxima": lambda x: functional.adaptive_max_pool2d(x.round()[None], (2, 3), True),
    "uneven windows in a volume": lambda x: functional.adaptive_avg_pool3d(x.expand(1, 5, 3, 7), (2, 2, 3)),
    "a power of 0 in a batch": lambda x: linalg.matrix_power(x[:, :3].expand(2, 3, 3), 0) * x[0, 0],
    "an empty vector among the joined": lambda x: torch.cat([x, torch.empty(0), x], 1),
    "one size for both axes": lambda x: functional.avg_pool2d(x[None], [2], [1]),
    "both extremes of all": lambda x: (*x.aminmax(), *x.aminmax(dim=1, keepdim=True)),
    "sums by index in float16": lambda x: tied(x).half().index_add(0, torch.tensor([0, 0, 2]), tied(x).half()),
    "truths by index": lambda x: (x > 1).scatter_reduce(1, (x > 0).long(), x < -1, "amax"),
    "one value sought": lambda x: torch.searchsorted(x[0].sort().values, x[1, 0]),
    "cross entropy without a batch": lambda x: functional.cross_entropy(x[0], x[1].argmax()),
}


IN_TWO_DTYPES = {
    "stack": lambda x, other: torch.stack([other, x]),
    "concat": lambda x, other: torch.concat([x, other], 1),
    "pow": lambda x, other: other**x,
    "index_fill": lambda x, other: x.index_fill(0, torch.tensor([1]), other[0, 0]),
    "softmax": lambda x, other: (other.softmax(1, x.dtype), other.log_softmax(0, x.dtype)),
    "einsum": lambda x, other: torch.einsum("ij,ij->ij", x, other),
}


@pytest.mark.parametrize("name", IN_TWO_DTYPES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
def test_operands_of_two_dtypes(name, dtype):
    check(lambda x: IN_TWO_DTYPES[name](x, (x.abs() + 1).to(dtype)), 3, [7, 4])


BY_INDICES = {
    "read": lambda x, rows: (x[rows], x[rows, rows.long()], rows[rows]),
    "written": lambda x, rows: x.index_put((rows,), x[0], accumulate=True),
    "added": lambda x, rows: x.index_add(1, rows, x),
    "in bags": lambda x, rows: functional.embedding_bag(rows[None], x[:, :2]),
}


@pytest.mark.parametrize("name", BY_INDICES)
def test_indices_in_int32(name):
    check(lambda x: BY_INDICES[name](x, x.argmax(0).int()), 3, [7, 4, 30])


@pytest.mark.filterwarnings("ignore:.*uint8")
def test_masks_in_uint8():
    check(lambda x: (torch.where((x > 0).byte(), x, -x.exp()), x[(x > 0).byte()]), 3, [7, 4, 30])


@pytest.mark.parametrize("name", integers.ON_INTEGERS)
def test_an_operator_of_floats_on_integers(name):
    check(lambda x: getattr(torch, name)((x * 9).long()), 3, [7, 4])


IN_PLACE = {
    "a power": lambda x: x.abs().add(1).pow_(-0.5),
    "a diagonal": lambda x: (x.T @ x).fill_diagonal_(-1),
    "a transposition": lambda x: x.clone().transpose_(0, 1) + 1,
    "a number": lambda x: x.clone().copy_(2) + x,
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_a_call_in_place(name):
    model = OfOne(IN_PLACE[name])

    run_job("onnx", model, "export", rand(3, 7), unseen=[(rand(3, 7, seed=2),)])
    if name != "a number":  # tracing has no such call
        check(IN_PLACE[name], 3, [7, 4])


GRU = nn.GRU(3, 4).eval().requires_grad_(False)
FIXED_BY_TORCH = {
    "recurrent": lambda x: GRU(x.T[:, None])[0],
    "linspace": OF_ROWS["linspace"],
    "affine_grid": lambda x: functional.affine_grid(x[None, :2, :3], [1, 1, x.shape[1], 4], align_corners=False),
    "pooling": lambda x: functional.max_pool1d(x[None], 2),
}


@pytest.mark.parametrize("name", FIXED_BY_TORCH)
def test_a_size_stays_free_where_a_write_has_torch_trace_the_program_again(name):
    def function(x):
        copy = x.clone()
        copy.T[0].mul_(2)
        return FIXED_BY_TORCH[name](copy)

    check(function, 3, [7, 4, 30])


def test_a_size_stays_free_where_pieces_of_a_tensor_are_changed_in_place():
    def function(x):
        whole = x.T[:, :, None].repeat(1, 1, 2)
        red, green, blue = whole.unbind(1)
        return blue.sub_(green).mul_(red > 0) + whole.sum(1)

    check(function, 3, [7, 4, 30])


@pytest.mark.parametrize("name", UNUSUAL_CALLS)
def test_an_unusual_call(name):
    run_job("onnx", OfOne(UNUSUAL_CALLS[name]), "export", rand(3, 7), unseen=[(rand(3, 7, seed=2),)])


def test_an_operator_with_nested_results_is_refused_by_name():
    with pytest.raises(UnsupportedError, match="`aten::histogramdd` in the top module"):
        freezecli.export_onnx(save(OfOne(lambda x: torch.histogramdd(x, [2, 2])[1][0]), "export", [rand(5, 2)]))


def test_affine_grid_on_a_free_size():
    def warp(x):
        grid = functional.affine_grid(x[:, 0, :2, :3], x.shape, align_corners=False)
        return functional.grid_sample(x, grid, align_corners=False)

    run_job("onnx", OfOne(warp), "trace", rand(2, 2, 6, 5), free={2: "height"}, unseen=[(rand(2, 2, 9, 5),)])


def test_grouped_matrix_products_with_an_empty_group():
    experts = rand(3, 8, 4)

    def mixture(x):
        ends = torch.stack([(x[:, 0] > 0).sum(), (x[:, 0] > 0).sum(), (x[:, 0] == x[:, 0]).sum()])
        return torch._grouped_mm(x, experts, ends.int())

    # torch.export records it only in bfloat16.
    run_job("onnx", OfOne(mixture), "trace", rand(6, 8), unseen=[(rand(6, 8, seed=2),), (rand(6, 8).abs(),)])


def test_one_refusal_names_every_operator_with_its_module():
    model = nn.Sequential(Function(lambda x: linalg.svd(x)[0]), nn.Tanh(), Function(lambda x: torch.igamma(x, x)))

    with pytest.raises(UnsupportedError, match=r"(?s)2 operators.*linalg_svd` in module '0'.*igamma` in module '2'"):
        freezecli.export_onnx(save(model, "export", [rand(3, 3)]))


def test_the_command_lists_what_is_supported():
    listed = cli("operators", "linalg_*").output.split()

    assert {"linalg_solve", "linalg_det", "linalg_cholesky"} <= set(listed)
    assert "relu" not in listed
