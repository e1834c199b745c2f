"""Adapters are merged into their base model."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers

import freezecli
from freezecli.base.errors import UnsupportedError, UsageError
from tests.formats.python.hub.test_sources import assert_generates_like, bert, blueprint_of, llama, run
from tests.support import assert_close

peft = pytest.importorskip("peft")
IDS = torch.tensor([[5, 6, 7, 8]])
TEXT = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}


def trained(model, settings=None, **options):
    """Save an adapter for the model, and return the model with it."""
    adapted = peft.get_peft_model(model, settings or peft.LoraConfig(r=2, **options))
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained("adapter")
    return adapted.eval()


def assert_loads_as(adapted, name="adapter"):
    with torch.no_grad():
        assert_close(blueprint_of(name).load()(**TEXT)["logits"], adapted(**TEXT).logits)


def change_settings(**changes):
    path = Path("adapter/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_an_adapter_with_a_head_of_its_own():
    bert("BertForPreTraining")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("tiny", num_labels=5)
    adapted = trained(model, task_type="SEQ_CLS")

    report = freezecli.export_onnx("adapter", "out/model.onnx")

    assert_close(run("out/model.onnx", TEXT)["logits"], adapted(**TEXT).logits.detach())
    config = json.loads(Path("out/config.json").read_text())
    assert (config["architectures"], len(config["id2label"])) == (["BertForSequenceClassification"], 5)
    assert Path("out/tokenizer.json").read_bytes() == Path("tiny/tokenizer.json").read_bytes()
    assert Path(report.source.path).name == "adapter"


@pytest.mark.slow
def test_an_adapted_decoder_generates_and_is_built_again_when_its_base_changes():
    adapted = trained(llama(), task_type="CAUSAL_LM")
    Path("freezecli.yaml").write_text("model: adapter\ntargets:\n  - output: out/model.onnx\n")

    freezecli.build_targets()

    assert_generates_like(adapted.get_base_model(), "out/model.onnx")
    freezecli.build_targets(check=True)
    llama()
    with pytest.raises(freezecli.FreezeError):
        freezecli.build_targets(check=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["lm_head", "q_proj"]},
        {"target_modules": ["embed_tokens"], "task_type": "CAUSAL_LM"},
        {"modules_to_save": ["lm_head"], "use_dora": True},
    ],
)
def test_a_tied_weight_is_adapted_in_one_place_only(options):
    assert_loads_as(trained(llama(), **options))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_added_tokens():
    model = llama()
    model.resize_token_embeddings(44, mean_resizing=False)

    assert_loads_as(trained(model, task_type="CAUSAL_LM"))


def test_an_adapter_beside_its_model_is_applied_once():
    adapted = trained(llama(), task_type="CAUSAL_LM")
    change_settings(base_model_name_or_path="/gone")
    shutil.copytree("adapter", "tiny", dirs_exist_ok=True)

    assert_loads_as(adapted, "tiny")


def test_a_weight_that_neither_has_is_refused():
    bert("BertForMaskedLM")
    trained(transformers.AutoModelForSequenceClassification.from_pretrained("tiny"), task_type="SEQ_CLS")

    with pytest.raises(UsageError, match=r"adapter lacks bert\.pooler"):
        blueprint_of("adapter")


def test_a_base_that_is_gone_or_another():
    trained(llama(), task_type="CAUSAL_LM")

    llama(head_dim=16)
    with pytest.raises(UsageError, match="does not fit tiny"):
        blueprint_of("adapter")
    change_settings(base_model_name_or_path="./gone")
    with pytest.raises(UsageError, match=r"is not at \./gone"):
        blueprint_of("adapter")


def test_a_learned_prompt_is_refused():
    trained(llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))

    with pytest.raises(UnsupportedError, match="cannot be merged"):
        blueprint_of("adapter")


def test_without_peft_the_message_says_what_to_install(monkeypatch):
    trained(llama())
    monkeypatch.setitem(sys.modules, "freezecli.formats.python.hub.merging", None)

    with pytest.raises(UsageError, match="needs peft") as caught:
        blueprint_of("adapter")

    assert "[adapters]" in caught.value.hint
