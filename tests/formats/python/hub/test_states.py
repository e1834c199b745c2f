"""Decoders whose layers keep something else than keys and values."""

import itertools

import onnxruntime
import pytest
import torch

import freezecli
from freezecli.base.errors import UnsupportedError
from freezecli.formats.python.eager import nested
from freezecli.formats.python.hub import caching
from tests.formats.python.hub.test_sources import SIZES, assert_generates_like, blueprint_of, empty_cache, run, saved
from tests.manual import blocks
from tests.support import assert_close

DECODER = SIZES | {"vocab_size": 40, "num_key_value_heads": 2, "initializer_range": 0.2, "pad_token_id": 0}
MAMBA = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 1, "state_size": 4, "initializer_range": 0.5}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
MODELS = {
    "Lfm2ForCausalLM": DECODER | {"layer_types": ["conv", "full_attention"]},
    "MambaForCausalLM": MAMBA,
    "Mamba2ForCausalLM": MAMBA | {"num_heads": 4, "head_dim": 8, "n_groups": 2, "chunk_size": 4},
    "Qwen3_5ForCausalLM": DECODER | DELTA | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16},
}
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in MODELS if name != "MambaForCausalLM"]


@pytest.mark.parametrize("cls", ["MambaForCausalLM", *SLOW])
def test_a_file_generates_and_goes_on_from_a_state_with_several_tokens(cls):
    model = saved(cls, **MODELS[cls])

    freezecli.export_onnx("tiny", "model.onnx")

    assert_generates_like(model, "model.onnx")
    ids, cache = torch.randint(3, 40, (1, 80)), empty_cache("model.onnx", 1)
    for start, stop in ((0, 7), (7, 80)):
        feeds = {"input_ids": ids[:, start:stop], "position_ids": torch.arange(start, stop)[None]}
        results = run("model.onnx", feeds | cache | {"attention_mask": torch.ones_like(ids[:, :stop])})
        cache = {name: results[name.replace("past_key_values", "present")] for name in cache}
    assert_close(results["logits"], model(ids).logits[:, 7:].detach())
    example = {}
    exec(blocks("docs/hub.md", "python")[0], example)
    wanted = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4, do_sample=False, eos_token_id=None)
    assert list(itertools.islice(example["generate"]("model.onnx", [5, 6, 7]), 4)) == wanted[0, 3:].tolist()


@pytest.mark.parametrize(
    ("cls", "shapes"),
    [
        ("Lfm2ForCausalLM", {"0.conv_state": (32, 3), "1.key": (2, 0, 8), "1.value": (2, 0, 8)}),
        ("Mamba2ForCausalLM", {"0.conv_state": (48, 4), "0.recurrent_state": (4, 8, 4)}),
    ],
)
def test_a_state_starts_as_zeros_and_is_never_written_to(cls, shapes):
    model = saved(cls, **MODELS[cls])
    step = caching.decoder_forward(model)
    prompt = {"input_ids": torch.tensor([[5, 6]]), "attention_mask": torch.ones(1, 2, dtype=torch.int64)}

    with torch.no_grad():
        empty = caching.emptied(caching.as_past(step(**prompt)))
        logits = step(**nested(prompt | empty))["logits"]

    assert {name.partition(".")[2]: tuple(state.shape[1:]) for name, state in empty.items()} == shapes
    assert not any(state.any() for state in empty.values())
    assert_close(logits, model(**prompt).logits.detach())


def test_layers_that_keep_nothing_leave_a_gap_in_the_numbers():
    assert nested({"cache.0.key": 1, "cache.2.key": 2}) == {"cache": {"0": {"key": 1}, "2": {"key": 2}}}
    assert nested({"cache.1": 2, "cache.0": 1}) == {"cache": [1, 2]}


@pytest.mark.slow
def test_a_recurrence_is_frozen_as_a_loop():
    model = saved("MambaForCausalLM", **MAMBA)

    freezecli.freeze("tiny", "model.pt2")

    ids = torch.randint(3, 40, (3, 21))
    state = [{"conv_state": torch.zeros(3, 32, 4), "recurrent_state": torch.zeros(3, 32, 4)}]
    frozen = torch.export.load("model.pt2").module()
    results = frozen(input_ids=ids, attention_mask=torch.ones_like(ids), past_key_values=state)
    assert_close(results["logits"], model(ids).logits.detach())


@pytest.mark.slow
def test_sparse_attention_keeps_the_keys_that_choose_its_tokens():
    widths = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 6}
    index = {"index_topk": 8, "index_head_dim": 8, "index_n_heads": 32}
    settings = DECODER | widths | index | {"num_hidden_layers": 1, "num_key_value_heads": 4}
    model = saved("DeepseekV32ForCausalLM", **settings)

    freezecli.export_onnx("tiny", "model.onnx")

    assert_generates_like(model, "model.onnx")
    shapes = {value.name: value.shape for value in onnxruntime.InferenceSession("model.onnx").get_inputs()}
    assert shapes["past_key_values.0.compressed_indexer"] == ["batch", "past", 8]


def test_a_window_that_only_the_cache_keeps_is_kept():
    model = saved("LlamaForCausalLM", **DECODER, sliding_window=4)
    ids = torch.randint(3, 40, (1, 9))
    wanted = model.generate(ids, max_new_tokens=3, min_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    tokens = iter(wanted.sequences[:, 9:].split(1, 1))

    with torch.no_grad():
        prompt = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        generation = caching.generate(caching.decoder_forward(model), prompt, 3, lambda _: next(tokens))

    assert_close(generation.logits, wanted.logits[-1])


def test_a_state_outside_the_cache_is_refused_at_once():
    saved("RwkvForCausalLM", vocab_size=40, hidden_size=8, num_hidden_layers=2)

    with pytest.raises(UnsupportedError, match="outside transformers' cache"):
        blueprint_of()


@pytest.mark.slow
def test_a_model_without_a_cache_takes_the_whole_text():
    model = saved("OpenAIGPTLMHeadModel", vocab_size=40, n_embd=16, n_layer=1, n_head=2)

    freezecli.export_onnx("tiny", "model.onnx")

    ids = torch.randint(3, 40, (1, 30))
    feeds = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": torch.arange(30)[None]}
    assert_close(run("model.onnx", feeds)["logits"], model(ids).logits.detach())
