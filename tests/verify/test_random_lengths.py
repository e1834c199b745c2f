"""ONNX sources in which a draw decides a length, as in voices."""

import numpy
import onnx
import pytest

import freezecli

VOICE = """
<ir_version: 8, opset_import: ["" : 15]>
voice (float[phonemes] durations, float[2] scales) => (float[samples] wave, int64[1] count)
<float zero = {0}, float one = {1}, float rate = {20}, int64 first = {0}, int64 second = {1}> {
    copied = Identity(durations)
    noise = RandomNormalLike(copied)
    spread = Gather(scales, first)
    jitter = Mul(noise, %s)
    varied = Add(copied, jitter)
    pace = Gather(scales, second)
    bounded = Sigmoid(varied)
    seconds = Mul(bounded, pace)
    total = ReduceSum<keepdims = 0>(seconds)
    samples = Mul(total, rate)
    steps = Range(zero, samples, one)
    wave = Sin(steps)
    count = Shape(noise)
}
"""


def export(factor, **options):
    onnx.save(onnx.parser.parse_model(VOICE % factor), "voice.onnx")
    numpy.savez("inputs.npz", durations=numpy.linspace(-1, 1, 7, dtype="f"), scales=numpy.array([0.8, 1], "f"))
    return freezecli.export_onnx("voice.onnx", input_files=["inputs.npz"], **options)


def cosine_for_sine(model):
    next(node for node in model.graph if node.op_type == "Sin").op_type = "Cos"


def test_a_random_length_fails_no_right_file():
    report = export("one")

    assert report.verification.status == "passed" and report.verification.random_outputs == ["wave"]


def test_a_voice_is_compared_by_value_with_its_noise_at_zero():
    assert export("spread").verification.status == "passed"
    with pytest.raises(freezecli.VerificationError, match="noise at zero"):
        export("spread", passes=[{"name": f"{__name__}:cosine_for_sine", "level": "onnx"}])
