"""The files beside a hub model's output, and what is asked of the hub."""

import json
import os
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import tokenizers
import torch
import transformers

from freezecli.base import staging
from freezecli.base.errors import UsageError
from freezecli.formats.python.hub import checkpoint
from freezecli.formats.python.hub.local_paths import without_local_paths
from freezecli.jobs.bundles import _publish
from tests.formats.python.hub.test_accounting import change_config
from tests.formats.python.hub.test_sources import SIZES, WORDS, bert, blueprint_of, llama, saved


def beside(**settings):
    """Write the sidecars to `out`, and return the warnings."""
    blueprint = blueprint_of(**settings)
    Path("out").mkdir()
    blueprint.write_sidecars(Path("out"), "model.onnx", {})
    return " ".join(blueprint.warnings)


def read(path):
    return json.loads(Path(path).read_text())


def test_a_tokenizer_keeps_its_own_files_and_none_of_our_settings():
    bert(has_tokenizer=False)
    Path("tiny/additional_chat_templates").mkdir()
    files = {
        "vocab.txt": "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]),
        "special_tokens_map.json": '{"bos_token": "</s>"}',
        "normalizer.json": "{}",
        "chat_template.jinja": "plain",
        "additional_chat_templates/tools.jinja": "with tools",
    }
    for name, text in (files | {"notes.txt": "private"}).items():
        Path("tiny", name).write_text(text)

    beside()

    assert {name: Path("out", name).read_text() for name in files} == files
    assert not Path("out/notes.txt").exists()
    assert len(tokenizers.Tokenizer.from_file("out/tokenizer.json").encode("the " * 300).ids) == 302
    assert transformers.AutoTokenizer.from_pretrained("out").bos_token == "</s>"


@pytest.mark.parametrize("damaged", ["tokenizer.json", "preprocessor_config.json"])
def test_a_damaged_tokenizer_or_processor_is_not_taken_to_be_absent(damaged):
    saved("ViTModel", has_tokenizer=False, image_size=16, **SIZES)
    Path("tiny", damaged).write_text('{"cut')

    with pytest.raises(UsageError, match=r"cannot load the (tokenizer|image processor)"):
        blueprint_of()


def test_no_local_path_is_published():
    bert()
    change_config(_name_or_path="runs/alice", teacher="/home/alice/teacher")
    settings = read("tiny/tokenizer_config.json") | {"special_tokens_map_file": "C:\\Users\\alice\\map.json"}
    Path("tiny/tokenizer_config.json").write_text(json.dumps(settings))

    beside()

    assert not [path for path in Path("out").iterdir() if "alice" in path.read_text()]
    assert transformers.AutoTokenizer.from_pretrained("out").pad_token == "<pad>"


def test_what_only_looks_like_a_path_stays():
    kept = {"id2label": {"0": "/m/09x0r"}, "sep_token": "/s/", "vocab_file": "vocab.txt", "tower_path": "owner/name"}
    private = {"text_config": {"_name_or_path": "/a/b"}, "auto_map": {"AutoConfig": "/a/b--net.Config"}}

    assert without_local_paths(kept | private) == kept | {"text_config": {}, "auto_map": {"AutoConfig": "net.Config"}}


def test_genai_gets_the_models_own_tokens_context_and_search():
    saved("MptForCausalLM", vocab_size=40, d_model=16, n_heads=2, n_layers=1, max_seq_len=64, eos_token_id=[2, 5])
    search = {"num_beams": 3, "no_repeat_ngram_size": 2, "min_length": 4, "max_length": 30, "length_penalty": 0.5}
    Path("tiny/generation_config.json").write_text(json.dumps(search | {"suppress_tokens": [7]}))
    Path("tiny/tokenizer_config.json").write_text("{}")

    warnings = beside(runtime="onnxruntime")

    written = read("out/genai_config.json")
    assert (written["model"]["eos_token_id"], written["model"]["context_length"]) == ([2, 5], 64)
    assert search.items() <= written["search"].items()
    assert "suppress_tokens" in warnings
    assert "tokenizer_class" in read("out/tokenizer_config.json")


def test_genai_gets_no_invented_end_token():
    llama(eos_token_id=None)

    assert "end token" in beside(runtime="onnxruntime")
    assert not Path("out/genai_config.json").exists()


def test_genai_gets_no_cache_that_it_cannot_hold():
    widths = {"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6, "kv_lora_rank": 8, "q_lora_rank": 8}
    saved("DeepseekV3ForCausalLM", vocab_size=40, num_key_value_heads=4, **SIZES, **widths)

    assert "one shape" in beside(runtime="onnxruntime")
    assert not Path("out/genai_config.json").exists()


@pytest.fixture
def hub_with_bin_weights(monkeypatch):
    """A cached repository, so that nothing is asked of the hub. Returns its folder."""
    commit = "a" * 40
    folder = Path("cache/models--owner--name/snapshots", commit).absolute()
    torch.save(bert(folder=folder).state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    listed = [path.name for path in folder.iterdir()]

    def download(repository, name, **_):
        if name not in listed:
            raise huggingface_hub.errors.EntryNotFoundError(name)
        if not (folder / name).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError("429 Too Many Requests")
        return str(folder / name)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(folder.parents[2]))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(transformers.utils.hub, "hf_hub_download", download)
    monkeypatch.setattr(transformers.tokenization_utils_base, "list_repo_templates", lambda *_, **__: [])
    monkeypatch.setattr(transformers.modeling_utils, "has_file", lambda *_, **__: False)
    monkeypatch.setattr(checkpoint, "_list_files", lambda *_, **__: listed)
    return folder


def test_bin_weights_start_no_conversion(hub_with_bin_weights, monkeypatch):
    started = []
    monkeypatch.setattr(transformers.modeling_utils, "Thread", lambda **settings: started.append(settings))
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)

    assert hub_with_bin_weights / "pytorch_model.bin" in blueprint_of("hf:owner/name").files
    assert not started


def test_a_file_that_the_hub_fails_to_send_is_not_taken_to_be_absent(hub_with_bin_weights):
    (hub_with_bin_weights / "tokenizer_config.json").unlink()

    with pytest.raises(UsageError, match=r"tokenizer_config\.json.*429"):
        blueprint_of("hf:owner/name")


def publish(name, files):
    output = Path("out", name)
    with staging.staged(output) as stage:
        stage.write_text(str(files))
        for sidecar, text in files.items():
            (stage.parent / sidecar).parent.mkdir(exist_ok=True)
            (stage.parent / sidecar).write_text(text)
        _publish(stage.parent, output, [output], "onnx", list(files), [])


def contents():
    return {path.as_posix(): path.is_file() and path.read_text() for path in Path("out").rglob("*")}


def test_files_in_subfolders_are_published_all_or_none(monkeypatch):
    publish("model.onnx", {"1_Pooling/config.json": "first", "2_Dense/config.json": "first"})
    before = contents()
    replace = os.replace

    def fail_at_the_model(old, new):
        if Path(old).match("new/model.onnx"):
            raise KeyboardInterrupt
        replace(old, new)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", fail_at_the_model)
        publish("model.onnx", {"1_Pooling/config.json": "second", "2_LayerNorm/config.json": "second"})
    assert contents() == before

    publish("model.onnx", {"1_Pooling/config.json": "second"})

    assert Path("out/1_Pooling/config.json").read_text() == "second" and not Path("out/2_Dense").exists()
    shutil.rmtree("out/1_Pooling")
    Path("out/1_Pooling").write_text("the user's")
    with pytest.raises(UsageError, match="1_Pooling is in the way"):
        publish("model.onnx", {"1_Pooling/config.json": "second"})


def test_each_variant_in_a_folder_can_be_rebuilt_alone_but_another_model_is_kept_out():
    publish("a.onnx", {"config.json": "first", "vocab.txt": "words"})
    publish("b.onnx", {"config.json": "first", "vocab.txt": "words"})

    publish("b.onnx", {"config.json": "second"})
    assert Path("out/vocab.txt").exists()
    publish("a.onnx", {"config.json": "third"})

    assert Path("out/config.json").read_text() == "third" and not Path("out/vocab.txt").exists()
    with pytest.raises(UsageError, match="in the way"):
        publish("other.onnx", {"config.json": "other"})
