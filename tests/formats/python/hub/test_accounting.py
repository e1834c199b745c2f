"""A hub model is written whole or not at all, and is verified whole."""

import json
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import torch

import freezecli
from freezecli.base.errors import UnsupportedError
from freezecli.formats.onnx.running.runner import OnnxRunner
from tests.formats.python.hub.test_sources import SIZES, bert, blueprint_of, llama, saved

TEXT = SIZES | {"model_type": "llama", "vocab_size": 40}
VISION = SIZES | {"image_size": 16, "patch_size": 8}


def add_weights(*names):
    weights = {name: value.clone() for name, value in safetensors.torch.load_file("tiny/model.safetensors").items()}
    weights |= {name: torch.ones(2) for name in names}
    safetensors.torch.save_file(weights, "tiny/model.safetensors", {"format": "pt"})


def change_config(**changes):
    path = Path("tiny/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_tower_is_left_out_only_on_request():
    saved(
        "VideoLlavaForConditionalGeneration",
        text_config=dict(TEXT),
        vision_config=VISION,
        image_token_id=39,
        vision_feature_layer=-1,
    )

    with pytest.raises(UnsupportedError, match=r"video_tower.*pixel_values_videos"):
        blueprint_of()

    assert blueprint_of(task="text-generation").decoder


def test_only_a_task_for_text_asks_to_drop_the_pictures():
    saved(
        "LlavaForConditionalGeneration",
        text_config=dict(TEXT),
        vision_config=VISION,
        image_token_id=39,
        vision_feature_layer=-1,
    )

    assert "inputs_embeds" in blueprint_of(task="image-text-to-text").hints.sample
    assert "input_ids" in blueprint_of(task="text-generation").hints.sample


def test_an_input_that_the_model_would_make_up_is_named():
    bert("LayoutLMModel")

    with pytest.raises(UnsupportedError, match="bbox"):
        blueprint_of()


def test_a_tuned_head_is_left_out_only_on_request():
    bert()
    change_config(architectures=["BertModel"])

    with pytest.raises(UnsupportedError, match=r"classifier\.weight"):
        blueprint_of()

    blueprint_of(task="feature-extraction")


@pytest.mark.parametrize("name", ["model.layers.2.mlp.up_proj.weight", "model.layers.0.self_attn.q_proj.lora_A.weight"])
def test_no_task_drops_a_weight_of_the_body(name):
    llama()
    add_weights(name)

    for task in (None, "feature-extraction"):
        with pytest.raises(UnsupportedError, match=name.removeprefix("model.")):
            blueprint_of(task=task)


@pytest.mark.parametrize("named", [None, ["BertForMaskedLM"]])
def test_what_is_left_of_pretraining_is_no_obstacle(named):
    bert("BertForPreTraining")
    change_config(architectures=named)
    add_weights("bert.encoder.layer.0.attention.self.masked_bias", "bert.encoder.layer.0.attention.self.bias")

    blueprint_of()


def test_a_users_prompt_is_verified_with_the_steps_after_it(monkeypatch):
    saved("GPT2LMHeadModel", vocab_size=40, n_embd=8, n_layer=1, n_head=2)
    numpy.savez("prompt.npz", input_ids=numpy.arange(3, 30)[None])
    seen = set()
    call = OnnxRunner.call

    def watched(runner, method, sample):
        seen.add((sample["input_ids"].shape[1], sample["past_key_values.0.key"].shape[2]))
        return call(runner, method, sample)

    monkeypatch.setattr(OnnxRunner, "call", watched)

    freezecli.export_onnx("tiny", "out/model.onnx", input_files=["prompt.npz"])

    assert {(27, 0), (1, 27), (1, 28), (1, 29)} <= seen


@pytest.mark.slow
def test_a_layers_arm_for_training_is_no_tower():
    widths = {"hidden_size": 16, "ffn_dim": 16, "flow_size": 16, "upsample_initial_channel": 32}
    layers = {"num_hidden_layers": 1, "prior_encoder_num_flows": 1, "duration_predictor_num_flows": 2}
    saved("VitsModel", "voice", has_tokenizer=False, **widths, **layers, noise_scale=0.0, noise_scale_duration=0.0)

    assert freezecli.export_onnx("voice").verification.status == "passed"
