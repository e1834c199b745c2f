"""Rotary frequencies that switch with the length."""

import copy

import pytest
import torch

import freezecli
from tests.formats.python.hub.test_sources import SIZES, blueprint_of, empty_cache, run, saved
from tests.support import assert_close

DECODER = SIZES | {"vocab_size": 40, "num_hidden_layers": 1, "initializer_range": 0.2, "pad_token_id": 0}
FACTORS = {"short_factor": [1.0, 1.0, 1.1, 1.2], "long_factor": [1.0, 3.0, 6.0, 9.0]}
SETTINGS = {
    "longrope": {"rope_parameters": {"rope_type": "longrope", "original_max_position_embeddings": 40, **FACTORS}},
    "dynamic": {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 40},
}


@pytest.mark.parametrize("kind", ["dynamic", pytest.param("longrope", marks=pytest.mark.slow)])
def test_a_file_is_right_on_both_sides_of_the_switch_and_keeps_no_state(kind):
    model = saved("LlamaForCausalLM", **DECODER, **SETTINGS[kind])

    freezecli.export_onnx("tiny", "model.onnx")

    for length in (100, 41, 40, 5):
        ids = torch.randint(3, 40, (1, length))
        feeds = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": torch.arange(length)[None]}
        results = run("model.onnx", feeds | empty_cache("model.onnx", 1))
        assert_close(results["logits"], copy.deepcopy(model)(ids).logits.detach())


@pytest.mark.parametrize("kind", SETTINGS)
def test_verification_reaches_both_sides_of_the_switch(kind):
    saved("LlamaForCausalLM", **DECODER, **SETTINGS[kind])

    samples = blueprint_of().hints.further

    assert {40, 41, 80} <= {int(sample["position_ids"].max()) + 1 for sample in samples}


@pytest.mark.slow
def test_a_model_without_a_cache_switches_too():
    model = saved("LlamaModel", **DECODER, **SETTINGS["dynamic"])

    freezecli.export_onnx("tiny", "model.onnx")

    ids = torch.randint(3, 40, (2, 90))
    results = run("model.onnx", {"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    assert_close(results["last_hidden_state"], model(ids).last_hidden_state.detach())
