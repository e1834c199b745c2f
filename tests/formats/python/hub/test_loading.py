"""A model's weights go to a temporary file as they are loaded, and a model that cannot fit is refused first."""

import shutil
import tempfile
from pathlib import Path

import pytest
import torch
import transformers

import freezecli
from freezecli.base import room
from freezecli.base.errors import UsageError
from freezecli.formats.python.hub import loading
from freezecli.formats.python.hub.checkpoint import find_checkpoint
from freezecli.formats.python.hub.sizing import Destination
from freezecli.formats.python.weight_file import WeightFile
from tests.formats.python.hub.test_sources import SIZES, llama


def load(destination=None):
    return loading.load_model(
        find_checkpoint(Path("tiny"), trust=False), None, None, destination or Destination(None, 0)
    )


@pytest.mark.parametrize("layout", ["shards", "bin", "larger than memory"])
def test_weights_are_mapped_as_they_arrive_whatever_transformers_joins(layout, monkeypatch):
    config = transformers.MixtralConfig(**SIZES, vocab_size=40, num_key_value_heads=2, tie_word_embeddings=True)
    model = transformers.MixtralForCausalLM(config).bfloat16()
    model.save_pretrained("tiny", max_shard_size="50kB" if layout == "shards" else "1GB")
    if layout == "bin":
        Path("tiny/model.safetensors").unlink()
        torch.save(model.state_dict(), "tiny/pytorch_model.bin")
    if layout == "larger than memory":
        monkeypatch.setattr(loading, "memory_limit", lambda: 1000)
    in_memory = set()
    taken = []
    take = WeightFile.take

    def watched(file, parameter):
        take(file, parameter)
        in_memory.update([] if file.place_of(parameter) else [id(parameter)])
        taken.append(parameter.numel())

    monkeypatch.setattr(WeightFile, "take", watched)

    loaded = load()

    # Once as each arrives, and once more in the search for those that were missed.
    assert sum(taken) >= 2 * model.num_parameters() and not in_memory
    assert loaded.model.lm_head.weight is loaded.model.model.embed_tokens.weight
    with torch.no_grad():
        for parameter in loaded.model.parameters():
            parameter.zero_()
    again = loaded.load_again()
    assert all(loaded.weight_file.place_of(parameter) for parameter in again.parameters())
    torch.testing.assert_close(again.state_dict(), model.float().state_dict(), rtol=0, atol=0)


def test_a_weight_leaves_memory_though_its_loader_still_holds_it(tmp_path):
    held = torch.arange(12.0).view(3, 4).clone()
    parameter = torch.nn.Parameter(held)

    WeightFile(tmp_path, capacity=100).take(parameter)

    assert parameter.flatten().tolist() == held.flatten().tolist() == list(range(12))
    if hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        assert held.data_ptr() == parameter.data_ptr()


def with_free_bytes(monkeypatch, free):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage._replace(free=free(Path(folder))))


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_read(monkeypatch):
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"], dtype="bfloat16").save_pretrained("tiny")
    monkeypatch.setattr(room, "memory_limit", lambda: 10**8)
    with pytest.raises(UsageError, match=r"524\.3 MB of memory .* 100\.0 MB"):
        freezecli.export_onnx("tiny", output="out/model.onnx")

    monkeypatch.setattr(room, "memory_limit", lambda: 10**10)
    with_free_bytes(monkeypatch, lambda _: 40 * 10**9)
    with pytest.raises(UsageError, match=r"27\.0 GB for a temporary copy .* 25\.9 GB for the output, .* 40\.0 GB"):
        freezecli.export_onnx("tiny", output="out/model.onnx")


def test_a_model_that_just_fits_is_loaded(monkeypatch):
    size = 4 * llama().num_parameters()
    with_free_bytes(monkeypatch, lambda _: 2 * size)

    assert load(Destination(Path("model.onnx"), 4)).model


@pytest.mark.parametrize("trouble", ["full", "in memory"])
def test_a_temporary_folder_is_passed_over_for_the_outputs(trouble, monkeypatch, tmp_path):
    temporary = tmp_path / "small tmp"
    temporary.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    output = tmp_path / "new" / "model.onnx"
    assert room.scratch_folder(Path("tiny"), 1000, output) == temporary

    if trouble == "full":
        with_free_bytes(monkeypatch, lambda folder: 999 if folder == temporary else 1000)
    else:
        monkeypatch.setattr(room, "PROC", tmp_path)
        (tmp_path / "self").mkdir()
        (tmp_path / "self/mounts").write_text(f"a / ext4 rw 0 0\nb {tmp_path}/small\\040tmp tmpfs rw 0 0\n")

    assert room.scratch_folder(Path("tiny"), 1000, output) == tmp_path


def test_the_memory_limit_counts_swap_and_containers(monkeypatch, tmp_path):
    monkeypatch.setattr(room, "PROC", tmp_path)
    monkeypatch.setattr(room, "CGROUPS", tmp_path)
    assert room.memory_limit() is None

    (tmp_path / "meminfo").write_text("MemTotal:  8 kB\nMemFree:  1 kB\nSwapTotal:  2 kB\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert room.memory_limit() == 10 * 1024

    (tmp_path / "memory.max").write_text("4096\n")
    assert room.memory_limit() == 6 * 1024
