"""Folders of sentence-transformers as the source."""

import json
import shutil
from pathlib import Path

import numpy
import onnxruntime
import pytest
import safetensors.torch
import torch
from torch import nn

import freezecli
from freezecli.base.errors import UnsupportedError, UsageError
from freezecli.formats.python.hub.stages import Pooling
from tests.formats.python.hub.test_sources import SIZES, bert, blueprint_of, llama, padded_on_the_left, saved
from tests.support import assert_close, rand

MEAN = {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}


def list_stages(transformer_path="", **stages):
    rows = [{"path": transformer_path, "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, settings) in enumerate(stages.items(), 1):
        rows.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if settings:
            Path(f"tiny/{index}_{kind}").mkdir()
            Path(f"tiny/{index}_{kind}/config.json").write_text(json.dumps(settings))
    Path("tiny/modules.json").write_text(json.dumps([{"name": str(n), **row} for n, row in enumerate(rows)]))


def eager_results(ids, mask, **settings):
    with torch.no_grad():
        return blueprint_of(**settings).load()(input_ids=ids, attention_mask=mask)


def test_an_embedder_is_written_through_all_stages_and_with_their_files():
    model = saved("BertModel", "tiny/0_Transformer", vocab_size=40, **SIZES | {"num_hidden_layers": 1})
    dense = nn.Linear(32, 6)
    list_stages(
        "0_Transformer",
        Pooling=MEAN | {"include_prompt": False},
        Dense={"in_features": 32, "out_features": 6, "activation_function": "torch.nn.modules.activation.GELU"},
        Normalize={},
    )
    torch.save(dense.state_dict(prefix="linear."), "tiny/2_Dense/pytorch_model.bin")
    prompts = {"prompts": {"query": "the a "}, "default_prompt_name": "query"}
    Path("tiny/config_sentence_transformers.json").write_text(json.dumps(prompts))
    Path("freezecli.yaml").write_text("model: tiny\ntargets: [out/model.onnx]")

    assert freezecli.build_targets().verification.status == "passed"

    ids, mask = padded_on_the_left()
    session = onnxruntime.InferenceSession("out/model.onnx")
    assert [output.name for output in session.get_outputs()] == ["last_hidden_state", "sentence_embedding"]
    hidden = model(ids, mask).last_hidden_state
    for given, skipped in (({}, 2), ({"prompt_length": numpy.array([0])}, 0), ({"prompt_length": numpy.array([1])}, 1)):
        _, found = session.run(None, {"input_ids": ids.numpy(), "attention_mask": mask.numpy(), **given})
        kept = (mask.cumsum(1) > skipped)[..., None]
        mean = (hidden * kept).sum(1) / kept.sum(1).clamp_min(1)
        assert_close(torch.from_numpy(found), nn.functional.normalize(nn.functional.gelu(dense(mean))).detach())
    assert json.loads(Path("out/modules.json").read_text())[0]["path"] == ""
    assert Path("out/tokenizer.json").exists() and Path("out/2_Dense/pytorch_model.bin").exists()
    again = freezecli.build_targets()
    assert again.status == "up_to_date"
    assert all(Path(file.path).exists() for file in again.output.companions)
    assert Path("tiny/2_Dense/pytorch_model.bin") in blueprint_of().files


@pytest.mark.parametrize(
    ("mode", "pool"),
    [
        ("cls", lambda tokens: tokens[0]),
        ("lasttoken", lambda tokens: tokens[-1]),
        ("max", lambda tokens: tokens.amax(0)),
        ("mean_sqrt_len_tokens", lambda tokens: tokens.sum(0) / 3**0.5),
        ("weightedmean", lambda tokens: torch.tensor([1.0, 2, 3]) @ tokens / 6),
        (["mean", "cls"], lambda tokens: torch.cat([tokens.mean(0), tokens[0]])),
    ],
)
def test_pooling_passes_over_padding_on_either_side(mode, pool):
    tokens = rand(2, 5, 4)
    mask = torch.tensor([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1]])

    pooled = Pooling(4, mode)({"token_embeddings": tokens, "attention_mask": mask})["sentence_embedding"]

    assert_close(pooled, torch.stack([pool(tokens[0, :3]), pool(tokens[1, 2:])]))


def test_a_decoder_that_embeds_has_no_cache_and_is_cut_to_its_width():
    model = llama()
    list_stages(Pooling={"embedding_dimension": 32, "pooling_mode": "lasttoken"})
    Path("tiny/config_sentence_transformers.json").write_text('{"truncate_dim": 5}')
    ids, mask = padded_on_the_left()

    results = eager_results(ids, mask)

    assert list(results) == ["last_hidden_state", "sentence_embedding"]
    assert_close(results["sentence_embedding"], model.model(ids, mask).last_hidden_state[:, -1, :5].detach())
    assert blueprint_of(task="text-generation").decoder


def test_of_t5_the_encoder_embeds():
    model = saved("T5ForConditionalGeneration", vocab_size=40, d_model=32, d_ff=8, d_kv=8, num_layers=1, num_heads=2)
    list_stages(Pooling=MEAN)
    ids, mask = padded_on_the_left()

    results = eager_results(ids, mask)

    assert_close(results["sentence_embedding"][0], model.encoder(ids[:1]).last_hidden_state[0].mean(0).detach())


def test_a_cross_encoder_keeps_its_logits():
    model = bert()
    list_stages()
    Path("tiny/sentence_bert_config.json").write_text('{"transformer_task": "sequence-classification"}')
    ids, mask = padded_on_the_left()

    results = eager_results(ids, mask)

    assert list(results) == ["logits"]
    assert_close(results["logits"], model(ids, mask).logits.detach())


@pytest.mark.parametrize(
    ("stages", "named"),
    [
        ({"LSTM": {"hidden_dim": 4}}, "LSTM in 1_LSTM"),
        ({"Pooling": {"pooling_mode": "median"}}, "median"),
        ({"Dense": {"in_features": 1, "out_features": 1, "activation_function": "os.abort"}}, "os.abort"),
    ],
)
def test_a_stage_that_cannot_be_written_is_named_unless_the_task_drops_it(stages, named):
    bert("BertModel")
    list_stages(**stages)

    with pytest.raises(UnsupportedError, match=named):
        blueprint_of()

    assert "sentence_embedding" not in eager_results(*padded_on_the_left(), task="feature-extraction")


def test_a_stage_is_never_guessed():
    bert("BertModel")
    list_stages(Pooling=MEAN, LayerNorm={"dimension": 32})
    with pytest.raises(UsageError, match="no weights in 2_LayerNorm"):
        blueprint_of()
    safetensors.torch.save_file({"norm.weight": torch.ones(32)}, "tiny/2_LayerNorm/model.safetensors")
    with pytest.raises(UsageError, match=r"2_LayerNorm/model\.safetensors"):
        blueprint_of()
    shutil.rmtree("tiny/1_Pooling")
    with pytest.raises(UsageError, match=r"lacks 1_Pooling/config\.json"):
        blueprint_of()
    list_stages("../elsewhere")
    with pytest.raises(UsageError, match="outside the model"):
        blueprint_of()
