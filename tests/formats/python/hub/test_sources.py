"""transformers models as the source. They are tiny, and saved on the spot."""

import json
import sys
from pathlib import Path

import huggingface_hub
import numpy
import onnx
import onnxruntime
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

import freezecli
from freezecli.formats.python.hub.parts import hub_blueprints
from freezecli.recipe.schema import Recipe
from tests.cli.test_errors import refusal
from tests.support import assert_close, cli, manual_code

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
WORDS = ["<pad>", "<unk>", "</s>", *"the a and to of in on it was by for that".split()]  # noqa: SIM905


def saved(cls, folder="tiny", dtype=torch.float32, has_tokenizer=True, **settings):
    """Save a model, and return it as it is loaded in float32."""
    cls = getattr(transformers, cls)
    cls(cls.config_class(**settings)).to(dtype).save_pretrained(folder)
    if has_tokenizer:
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>").save_pretrained(folder)
    return cls.from_pretrained(folder, dtype=torch.float32).eval()


def llama(cls="LlamaForCausalLM", **settings):
    return saved(cls, vocab_size=40, num_key_value_heads=2, tie_word_embeddings=True, **SIZES, **settings)


def bert(cls="BertForSequenceClassification", **settings):
    return saved(cls, vocab_size=40, **SIZES, **settings)


def blueprint_of(name="tiny", **settings):
    """All that is known before the capture, which is what takes time."""
    return hub_blueprints(Path(name), Recipe(**settings))[-1]


def run(path, feeds):
    session = onnxruntime.InferenceSession(path)
    arrays = session.run(None, {each.name: numpy.asarray(feeds[each.name]) for each in session.get_inputs()})
    return {each.name: torch.from_numpy(array) for each, array in zip(session.get_outputs(), arrays, strict=True)}


def empty_cache(path, batch):
    inputs = onnxruntime.InferenceSession(path).get_inputs()
    shapes = {value.name: value.shape[1:] for value in inputs if "past_key" in value.name}
    return {
        name: torch.zeros(batch, *(size if isinstance(size, int) else 0 for size in shape))
        for name, shape in shapes.items()
    }


def padded_on_the_left():
    mask = torch.ones(3, 6, dtype=torch.int64)
    mask[1, :4] = 0
    return torch.randint(3, 40, (3, 6)), mask


def assert_generates_like(model, path, steps=5):
    (ids, mask), cache = padded_on_the_left(), empty_cache(path, 3)
    new = ids
    for _ in range(steps):
        positions = (mask.cumsum(1) - 1).clamp_min(0)
        feeds = {"input_ids": new, "attention_mask": mask, "position_ids": positions[:, -new.shape[1] :]}
        results = run(path, feeds | cache)
        wanted = model(ids, attention_mask=mask, position_ids=positions).logits[:, -1].detach()
        assert_close(results["logits"][:, -1], wanted)
        cache = {name: results[name.replace("past_key_values", "present")] for name in cache}
        new = wanted.argmax(-1, keepdim=True)
        ids, mask = torch.cat([ids, new], 1), torch.cat([mask, torch.ones_like(new)], 1)


def test_an_encoder_in_bfloat16_needs_no_flag():
    model = bert(dtype=torch.bfloat16)

    report = freezecli.export_onnx("tiny", functions=["BertLayer"])

    ids, mask = padded_on_the_left()
    results = run("tiny-exported/model.onnx", {"input_ids": ids, "attention_mask": mask})
    assert_close(results["logits"], model(ids, mask).logits.detach())
    assert (report.verification.inputs_from, report.functions[0].modules[0]) == (
        "from tokenized text",
        "bert.encoder.layer.0",
    )
    assert Path("tiny-exported/tokenizer.json").read_bytes() == Path("tiny/tokenizer.json").read_bytes()


def test_an_image_model_frozen():
    model = saved("ResNetForImageClassification", has_tokenizer=False, hidden_sizes=[8], depths=[1], embedding_size=8)

    report = freezecli.freeze("tiny", "out/model.pt2")

    pictures = torch.randn(3, 3, 40, 56)
    frozen = torch.export.load(report.output.path).module()
    assert_close(frozen(pixel_values=pictures)["logits"], model(pictures).logits.detach())


def test_the_task_picks_the_head_and_an_untrained_one_is_refused():
    bert("BertForMaskedLM")

    freezecli.export_onnx("tiny", "model.onnx", task="feature-extraction", verify=False)

    assert [each.name for each in onnx.load("model.onnx").graph.output] == ["last_hidden_state"]
    assert "lacks" in refusal(2, "export-onnx", "tiny", "--task", "text-classification")
    assert "Did you mean 'fill-mask'" in refusal(2, "export-onnx", "tiny", "--task", "fill_mask")


@pytest.mark.slow
def test_a_decoder_with_a_sliding_window_generates_through_its_cache():
    model = llama("MistralForCausalLM", sliding_window=3)

    report = freezecli.export_onnx("tiny", "out/model.onnx", functions=["MistralDecoderLayer"])

    assert_generates_like(model, "out/model.onnx")
    assert [each.calls for each in report.functions] == [2]
    assert report.after.parameters <= sum(each.numel() for each in model.parameters()) + 8
    assert not Path("out/genai_config.json").exists()


@pytest.mark.slow
def test_a_decoder_in_float16_has_the_attention_that_a_gpu_has_a_kernel_for():
    llama()

    report = freezecli.export_onnx("tiny", "out/model.onnx", runtime="onnxruntime", dtype="float16", verify=False)

    assert report.after.operators["MultiHeadAttention"] == 2 and "GroupQueryAttention" not in report.after.operators


def test_a_decoder_for_onnxruntime():
    model = llama()

    report = freezecli.export_onnx("tiny", "out/model.onnx", runtime="onnxruntime")

    assert_generates_like(model, "out/model.onnx")
    assert report.after.operators["GroupQueryAttention"] == 2
    assert "batch == 1 or length == 1 or past == 0" in report.output.conditions
    decoder = json.loads(Path("out/genai_config.json").read_text())["model"]["decoder"]
    assert (decoder["filename"], decoder["num_key_value_heads"], decoder["head_size"]) == ("model.onnx", 2, 8)


@pytest.mark.slow
def test_a_decoder_with_wide_heads_lists_no_condition_on_strides():
    model = llama(head_dim=64)

    report = freezecli.export_onnx("tiny", "out/model.onnx", verify=False)

    assert_generates_like(model, "out/model.onnx")
    assert [text for text in report.output.conditions if "*" in text] == []


@pytest.mark.slow
def test_a_quantized_decoder_calibrates_on_its_own_text():
    llama()

    report = freezecli.export_onnx("tiny", "out/model.onnx", runtime="onnxruntime", quantize="int4", verify=False)

    assert [each.name for each in report.quantization.outputs] == ["logits"]
    assert report.quantization.outputs[0].cosine > 0.98 and "built-in text" in report.quantization.measured_on


def test_an_encoder_and_a_decoder_are_built_together_and_cached():
    model = saved(
        "T5ForConditionalGeneration",
        vocab_size=40,
        d_model=16,
        d_ff=16,
        d_kv=8,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )
    Path("freezecli.yaml").write_text("model: tiny\nrename: {logits: scores}\ntargets: [out/model.onnx]")

    report = freezecli.build_targets()

    source, mask = padded_on_the_left()
    encoded = run("out/model.encoder.onnx", {"input_ids": source, "attention_mask": mask})
    feeds, ids = empty_cache("out/model.decoder.onnx", 3) | encoded, torch.zeros(3, 1, dtype=torch.int64)
    for _ in range(4):
        results = run("out/model.decoder.onnx", feeds | {"input_ids": ids[:, -1:], "encoder_attention_mask": mask})
        wanted = model(source, mask, decoder_input_ids=ids).logits[:, -1].detach()
        assert_close(results["scores"][:, -1], wanted)
        feeds |= {name.replace("present", "past_key_values"): each for name, each in results.items()}
        ids = torch.cat([ids, wanted.argmax(-1, keepdim=True)], 1)
    assert [each.verification.status for each in (*report.parts, report, report.pipeline)] == ["passed"] * 3
    assert not [
        each for each in onnx.load("out/model.decoder.onnx").graph.initializer if "EncDecAttention.k" in each.name
    ]
    assert freezecli.build_targets().status == "up_to_date"
    Path("out/model.encoder.onnx").unlink()
    assert "model.encoder.onnx is missing" in cli("build", "--check").output


def test_only_our_own_files_are_replaced():
    bert()
    freezecli.export_onnx("tiny", "out/model.onnx", verify=False)
    bert(num_labels=5, has_tokenizer=False)

    freezecli.export_onnx("tiny", "out/model.onnx", verify=False)

    assert Path("out/config.json").read_bytes() == Path("tiny/config.json").read_bytes()
    Path("out/config.json").write_text("{}")
    assert "out/config.json is in the way" in refusal(2, "export-onnx", "tiny", "-o", "out/model.onnx")


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ("GatedRepoError", "is gated"),
        ("RepositoryNotFoundError", "has no model"),
        ("LocalEntryNotFoundError", "offline"),
    ],
)
def test_what_the_hub_refuses(error, message, monkeypatch):
    def download(*_, **__):
        kind = getattr(huggingface_hub.errors, error)
        raise kind.__new__(kind)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)

    assert message in refusal(2, "export-onnx", "hf:owner/name@main")


def test_without_the_extra_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "freezecli.formats.python.hub.parts", None)

    assert "[hub]" in refusal(2, "export-onnx", "hf:owner/name")


@pytest.mark.slow
def test_a_model_of_text_and_pictures_takes_any_number_of_each():
    model = saved(
        "CLIPModel",
        text_config=SIZES | {"vocab_size": 40, "eos_token_id": 2},
        vision_config=SIZES | {"image_size": 16, "patch_size": 8},
    )

    freezecli.export_onnx("tiny", "out/model.onnx")

    ids, mask = padded_on_the_left()
    inputs = {"input_ids": ids, "attention_mask": mask.flip(1), "pixel_values": torch.randn(5, 3, 16, 16)}
    assert_close(run("out/model.onnx", inputs)["logits_per_image"], model(**inputs).logits_per_image.detach())


def without_weights(*prefixes):
    weights = safetensors.torch.load_file("tiny/model.safetensors")
    kept = {name: each.clone() for name, each in weights.items() if not name.startswith(prefixes)}
    safetensors.torch.save_file(kept, "tiny/model.safetensors", {"format": "pt"})


@pytest.mark.slow
def test_a_missing_weight_that_only_training_reads_is_no_obstacle():
    convolutions = {"conv_dim": [8], "conv_kernel": [400], "conv_stride": [400], "num_conv_pos_embeddings": 16}
    model = saved("Wav2Vec2ForCTC", has_tokenizer=False, **SIZES, **convolutions)
    without_weights("wav2vec2.masked_spec_embed")

    freezecli.export_onnx("tiny", "out/model.onnx")

    sounds = torch.randn(3, 5000)
    assert_close(run("out/model.onnx", {"input_values": sounds})["logits"], model(sounds).logits.detach())


def test_a_head_that_only_the_config_has_is_left_out_but_not_half_a_head():
    model = bert("BertForMaskedLM")
    without_weights("cls.predictions.transform.dense")
    assert "lacks cls.predictions.transform.dense.bias" in refusal(2, "export-onnx", "tiny")
    without_weights("cls.")

    report = freezecli.export_onnx("tiny", "out/model.onnx")

    ids, mask = padded_on_the_left()
    results = run("out/model.onnx", {"input_ids": ids, "attention_mask": mask})
    assert_close(results["last_hidden_state"], model.bert(ids, mask).last_hidden_state.detach())
    assert "no weights for the head of BertForMaskedLM" in report.warnings[0]


@pytest.mark.parametrize("option", [("-o", "tiny/model.safetensors"), ("--report", "tiny/config.json")])
def test_a_models_own_files_are_never_overwritten(option):
    bert()
    before = Path(option[1]).read_bytes()

    assert "would overwrite" in refusal(2, "export-onnx", "tiny", *option)

    assert Path(option[1]).read_bytes() == before


def dinov2(processed_side):
    """It was trained on pictures of 16 by 16, and resamples its positions for any other size."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    model = saved("Dinov2Model", has_tokenizer=False, **sizes)
    size = {"height": processed_side, "width": processed_side}
    transformers.ViTImageProcessor(size=size).save_pretrained("tiny")
    return model


@pytest.mark.parametrize("processed_side", [12, pytest.param(16, marks=pytest.mark.slow)])
def test_a_model_that_resamples_its_positions_takes_its_own_size_and_others(processed_side):
    model = dinov2(processed_side)

    freezecli.export_onnx("tiny", "out/model.onnx")

    for height, width in [(16, 16), (12, 12), (8, 32), (20, 13)]:
        pictures = torch.randn(2, 3, height, width)
        results = run("out/model.onnx", {"pixel_values": pictures})
        assert_close(results["last_hidden_state"], model(pictures).last_hidden_state.detach())


@pytest.mark.slow
def test_a_shortcut_that_gives_other_results_at_the_trained_size_is_caught(monkeypatch):
    embeddings = type(dinov2(12).embeddings)
    resample = embeddings.interpolate_pos_encoding

    def with_wrong_shortcut(self, tokens, height, width):
        positions = resample(self, tokens, height, width)
        return 2 * positions if type(height) is int and height == width == 16 else positions

    monkeypatch.setattr(embeddings, "interpolate_pos_encoding", with_wrong_shortcut)

    with pytest.raises(freezecli.VerificationError, match="height=16, width=16"):
        freezecli.export_onnx("tiny", "out/model.onnx")


@pytest.mark.slow
def test_a_model_that_pads_to_windows_keeps_its_picture_size():
    stages = {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4, "patch_size": 2}
    model = saved("SwinModel", has_tokenizer=False, image_size=32, **stages)

    report = freezecli.export_onnx("tiny", "out/model.onnx")

    pictures = torch.randn(3, 3, 32, 32)
    results = run("out/model.onnx", {"pixel_values": pictures})
    assert_close(results["pooler_output"], model(pictures).pooler_output.detach())
    assert report.output.signature.inputs[0].shape == ["batch", 3, 32, 32]


@pytest.mark.slow
def test_the_manuals_loop_for_an_encoder_and_a_decoder_with_a_fixed_batch():
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2, "initializer_factor": 3.0}
    model = saved("T5ForConditionalGeneration", vocab_size=40, decoder_start_token_id=0, **sizes)

    report = freezecli.export_onnx("tiny", "out/model.onnx", inputs="input_ids:1,length=5:int64")

    source = {"input_ids": torch.randint(3, 40, (1, 7)), "attention_mask": torch.ones(1, 7, dtype=torch.int64)}
    wanted = model.generate(**source, max_new_tokens=5, do_sample=False, eos_token_id=None)
    assert list(manual_code("parts.md")["translate"](source, 0, 5)) == wanted[0, 1:].tolist()
    assert report.parts[0].output.signature.inputs[0].shape == [1, "length"]
