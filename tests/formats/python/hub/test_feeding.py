"""--data, through a model's own tokenizer or processor."""

import json
import random
from pathlib import Path

import numpy
import pytest
import soundfile
import transformers

import freezecli
from freezecli.core.examples import Medium, Text, real_tokens
from tests.formats.python.hub.test_sources import WORDS, bert, blueprint_of, llama, saved

# Random weights give results that hardly vary.
ANY_LOSS = {"max_kl": 100}


def write_texts(count=24):
    texts = [" ".join(random.Random(seed).choices(WORDS[3:], k=4 + seed)) for seed in range(count)]
    Path("texts.txt").write_text("\n".join(texts))


def test_a_decoder_is_fed_chats_with_an_empty_cache():
    llama()
    Path("tiny/chat_template.jinja").write_text("{% for turn in messages %}by {{ turn.content }} </s> {% endfor %}")
    feeder = blueprint_of().hints.feeder

    chat = Text(messages=(("user", "the a"),))
    sample = feeder.finish(feeder.encoders[Medium.TEXT]([chat, Text("to")], False))

    assert sample["input_ids"][0, :3].tolist() == [WORDS.index(word) for word in ("by", "the", "a")]
    assert real_tokens(sample)[1].tolist()[-2:] == [False, True]
    assert sample["past_key_values.0.key"].shape == (2, 2, 0, 8)


@pytest.mark.slow
def test_a_quantized_decoder_is_judged_on_its_own_text_and_timed_on_a_token():
    llama()

    record = freezecli.export_onnx("tiny", "out/model.onnx", quantize="int4", gates=ANY_LOSS).quantization

    assert ([output.name for output in record.outputs], record.timed_on) == (["logits"], "a token of generation")
    assert record.measured_on == "8 examples of the built-in text" and record.probes >= 3


@pytest.mark.slow
def test_pairs_calibrate_and_judge_a_classifier():
    bert()
    pairs = [{"text": first, "text_pair": second} for first in WORDS[3:7] for second in WORDS[3:]]
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))

    report = freezecli.export_onnx(
        "tiny", "out/model.onnx", quantize="int8-static", data="pairs.jsonl", max_examples=40, gates=ANY_LOSS
    )

    record = report.quantization
    assert (record.examples.calibration, record.examples.held_out, record.outputs[0].is_scores) == (30, 10, True)
    assert "40 of its 48 texts" in record.measured_on and "pairs.jsonl" in report.verification.inputs_from


@pytest.mark.slow
@pytest.mark.parametrize("option", [{"data": "texts.txt"}, {"input_files": "ids.npz"}], ids=["texts", "arrays"])
def test_both_parts_of_an_encoder_decoder_have_the_users_examples(option):
    sizes = {"d_model": 32, "d_ff": 32, "d_kv": 16, "num_layers": 1, "num_heads": 2}
    saved("T5ForConditionalGeneration", vocab_size=40, decoder_start_token_id=0, **sizes)
    write_texts()
    numpy.savez("ids.npz", input_ids=numpy.random.default_rng(0).integers(3, 40, (24, 7)))

    report = freezecli.export_onnx(
        "tiny", "out/model.onnx", quantize="int8-static", gates=ANY_LOSS, verify=False, **option
    )

    for part in (report, *report.parts):
        assert (part.quantization.examples.calibration, part.quantization.examples.held_out) == (16, 8)


@pytest.mark.slow
def test_sounds_judge_half_precision():
    layers = {"conv_dim": [16, 16], "conv_stride": [8, 8], "conv_kernel": [10, 8], "num_conv_pos_embeddings": 4}
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    saved("Wav2Vec2Model", has_tokenizer=False, **layers, **sizes)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained("tiny")
    Path("calls").mkdir()
    for seed in range(6):
        soundfile.write(f"calls/{seed}.wav", numpy.random.default_rng(seed).uniform(-1, 1, 900 + 99 * seed), 8000)

    report = freezecli.freeze("tiny", "out/model.pt2", dtype="float16", data="calls")

    assert (report.verification.status, report.quantization.examples.held_out) == ("passed", 6)
    assert 0 < report.quantization.outputs[0].error < 0.02
