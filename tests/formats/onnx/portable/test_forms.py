"""Each other form of a node gives what the node gives."""

import numpy
import onnx_ir as ir
import pytest

from freezecli.formats.onnx.flat import infer_shapes
from freezecli.formats.onnx.portable.forms import FORMS, forms_for, use_forms
from freezecli.formats.onnx.portable.plain import use_plain_nodes
from freezecli.formats.onnx.running.sessions import small_session
from freezecli.formats.onnx.tidy import tidy
from tests.support import model_from_text, rand

SIGNATURE = "(float[a, 3, b] x, float[a, 3, c] odd, int64[2, 2] places) => (float[n] y)"
ODD = rand(2, 3, 4, seed=2).numpy()
ODD[0, 0] = numpy.nan, numpy.inf, -numpy.inf, 0
FEEDS = {"x": rand(2, 3, 4).numpy(), "odd": ODD, "places": numpy.array([[-1, 2], [0, -3]])}
NODES = [
    "r = Shape<start = -2>(x)",
    "r = Concat<axis = 1>(x, odd)",
    "s = Shape(x) k = Constant<value = float[3, 1] {1, 2, 3}>() r = Expand(k, s)",
    "r = Gather<axis = -1>(x, places)",
    "r = GatherND(x, places)",
    "r = IsNaN(odd)",
    "r = IsInf<detect_positive = 0>(odd)",
    "t = Transpose(places) r = Equal(places, t)",
    "r = Greater(odd, x)",
    "r = GreaterOrEqual(odd, odd)",
    "r = Cast<to = 9>(odd)",
    "r = Max(x, x, x)",
    "k = Constant<value = float {3}>() r = Pow(odd, k)",
    "k = Constant<value = float[4] {1, 2, 3, 4}>() r = LayerNormalization(x, k, k)",
    "r = AveragePool<kernel_shape = [2], pads = [1, 0], strides = [2]>(x)",
    "r = Gelu(x)",
    "k = Constant<value = float {0.03}>() s = Mul(odd, k) e = Erf(s) r = Div(e, k)",
    "t = Less(x, odd) u = Cast<to = 2>(t) r = Transpose(u)",
]


def model_with(nodes):
    flatten = "all = Constant<value = int64[1] {-1}>() f = Cast<to = 1>(r) y = Reshape(f, all)"
    model = ir.from_proto(model_from_text(f"{SIGNATURE} {{ {nodes} {flatten} }}"))
    infer_shapes(model)
    return model


def answer(model):
    tidy(model)
    return small_session(model).run(None, FEEDS)[0]


def test_every_form_keeps_the_results():
    used = set()
    for nodes in NODES:
        wanted = answer(model_with(nodes))
        for form in forms_for(model_with(nodes).graph, 20):
            model = model_with(nodes)
            assert use_forms(model, [form])
            numpy.testing.assert_allclose(answer(model), wanted, rtol=1e-5, atol=1e-6, err_msg=form.text)
            used.add(form.name)

    assert used == {form.name for form in FORMS}


@pytest.mark.parametrize("choices", ["k, d", "d, k"])
@pytest.mark.parametrize("infinity", ["inf", "-inf"])
def test_an_infinity_in_float64_is_computed_and_not_stored(choices, infinity):
    constant = f"k = Constant<value = double {{{infinity}}}>()"
    nodes = f"d = Cast<to = 11>(x) t = Less(x, odd) {constant} r = Where(t, {choices})"
    model = model_with(nodes)

    use_plain_nodes(model)

    numpy.testing.assert_array_equal(answer(model), answer(model_with(nodes)))
    constants = [node.attributes["value"].value.numpy() for node in model.graph if node.op_type == "Constant"]
    assert all(numpy.isfinite(constant).all() for constant in constants)
