"""Models of pictures and text. The loop of the manual must generate as transformers does, from unseen pictures."""

from pathlib import Path

import numpy
import pytest
import tokenizers
import torch
import transformers
from transformers import vision_utils
from transformers.models.llava_next import modeling_llava_next

import freezecli
from freezecli.base.errors import UnsupportedError
from freezecli.formats.python.hub.multimodal import grids, tiles
from freezecli.formats.python.hub.parts import hub_blueprints
from freezecli.recipe.schema import Recipe
from tests.formats.python.hub.test_sources import WORDS, blueprint_of, run
from tests.jobs.test_real_examples import write_photos
from tests.support import manual_code

LAYERS = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = LAYERS | {"vocab_size": 40, "num_key_value_heads": 1, "pad_token_id": 0, "initializer_range": 0.3}
VISION = LAYERS | {"image_size": 16, "patch_size": 4, "initializer_range": 0.3}
MARKS = ["<image>", "<start>", "<end>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
IMAGE = len(WORDS)
THREE_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
GRID = {"depth": 2, "num_heads": 2, "hidden_size": 32, "patch_size": 14, "initializer_range": 0.3}


def tokenizer(**named):
    vocabulary = {word: number for number, word in enumerate([*WORDS, *MARKS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.add_special_tokens(MARKS)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", extra_special_tokens=named)


def save(cls, *preprocessors, **settings):
    cls = getattr(transformers, cls)
    model = cls(cls.config_class(image_token_id=IMAGE, **settings)).eval().requires_grad_(False)
    for each in (model, *preprocessors):
        each.save_pretrained("tiny")
    return model


def photos(*sizes):
    chance = numpy.random.default_rng(0)
    return [chance.integers(0, 256, (*size, 3), dtype=numpy.uint8) for size in sizes]


def assert_responds_like(model, prompt, features, positions=None):
    generated = model.generate(**prompt, max_new_tokens=6, do_sample=False, eos_token_id=None)
    assert list(manual_code("parts.md")["respond"](prompt, features, 6, positions)) == generated[0, -6:].tolist()


def assert_describes_like(model, prompt, positions=None):
    assert_responds_like(model, prompt, manual_code("parts.md")["Part"]("vision")(prompt), positions)


def llava():
    pictures = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    processor = transformers.LlavaProcessor(pictures, tokenizer(), 4, "default", num_additional_image_tokens=1)
    vision = VISION | {"model_type": "clip_vision_model"}
    model = save(
        "LlavaForConditionalGeneration",
        processor,
        text_config=dict(TEXT),
        vision_config=vision,
        vision_feature_layer=-1,
    )
    return model, processor


def test_llava_through_its_processor():
    model, processor = llava()

    report = freezecli.export_onnx("tiny", "out/model.onnx")

    prompt = processor(
        text="the <image> and <image> of <image> was", images=photos((20, 30), (16, 16), (9, 9)), return_tensors="pt"
    )
    assert_describes_like(model, prompt)
    assert [part.name for part in report.pipeline.parts] == ["vision", "embedding", "decoder"]
    assert (report.verification.status, report.pipeline.verification.inputs_from) == ("passed", "from its processor")
    assert not [warning for own in (*report.parts, report) for warning in own.warnings]
    assert "a row for each of the pictures' tokens" in str(report.parts[1].output.conditions)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run("out/model.embedding.onnx", {"input_ids": prompt["input_ids"], "image_features": torch.ones(5, 32)})


@pytest.mark.slow
def test_one_part_is_quantized_on_the_users_pictures():
    llava()
    write_photos(24)

    report = freezecli.export_onnx("tiny", "out/model.onnx", quantize={"decoder": "int8"}, data="photos")

    assert [part.precision for part in report.pipeline.parts] == [None, None, "int8"]
    assert report.verification.status == "passed" and report.pipeline.quantization.outputs[0].kl < 0.05


@pytest.mark.slow
def test_idefics_with_tiles_and_rows_of_unequal_numbers_of_pictures():
    pictures = transformers.Idefics3ImageProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    processor = transformers.Idefics3Processor(pictures, tokenizer(), image_seq_len=4)
    model = save(
        "Idefics3ForConditionalGeneration",
        processor,
        text_config=dict(TEXT),
        vision_config=dict(VISION),
        pad_token_id=0,
    )

    freezecli.export_onnx("tiny", "out/model.onnx")

    assert_describes_like(model, processor(text="the <image> was", images=photos((20, 30)), return_tensors="pt"))
    batch = pictures([photos((9, 30)), photos((20, 20), (30, 9))], return_tensors="pt")
    wanted = model.get_image_features(batch["pixel_values"], batch["pixel_attention_mask"]).pooler_output
    torch.testing.assert_close(
        run("out/model.vision.onnx", batch)["image_features"], torch.cat(wanted), atol=1e-3, rtol=1e-3
    )


@pytest.mark.slow
def test_the_tokens_of_a_picture_see_each_other_in_gemma():
    words = tokenizer(image_token="<image>", boi_token="<start>", eoi_token="<end>")
    processor = transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16}), words, image_seq_length=4
    )
    text = TEXT | {"num_hidden_layers": 2, "head_dim": 16, "sliding_window": 5}
    text["layer_types"] = ["sliding_attention", "full_attention"]
    model = save("Gemma3ForConditionalGeneration", text_config=text, vision_config=dict(VISION), mm_tokens_per_image=4)
    model.model.multi_modal_projector.mm_input_projection_weight.normal_()
    for each in (model, processor):
        each.save_pretrained("tiny")

    report = freezecli.export_onnx("tiny", "out/model.onnx", runtime="onnxruntime")

    assert_describes_like(
        model, processor(text="a <start> in <start> was", images=[photos((20, 30), (8, 8))], return_tensors="pt")
    )
    assert "token_type_ids" in [tensor.name for tensor in report.output.signature.inputs]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "vision"),
    [
        ("Qwen2VL", {"embed_dim": 32}),
        (
            "Qwen2_5_VL",
            {"out_hidden_size": 32, "intermediate_size": 32, "window_size": 56, "fullatt_block_indexes": [1]},
        ),
        (
            "Qwen3VL",
            {
                "out_hidden_size": 32,
                "intermediate_size": 32,
                "num_position_embeddings": 16,
                "deepstack_visual_indexes": [0],
            },
        ),
    ],
)
def test_pictures_of_any_sizes_with_positions_along_three_axes(family, vision):
    pictures = transformers.Qwen2VLImageProcessor(size={"shortest_edge": 56 * 56, "longest_edge": 168 * 168})
    text = TEXT | THREE_AXES | {"head_dim": 16, "num_hidden_layers": 2}
    model = save(
        f"{family}ForConditionalGeneration", pictures, tokenizer(), text_config=text, vision_config=GRID | vision
    )

    report = freezecli.export_onnx("tiny", "out/model.onnx")

    prompt = dict(pictures(photos((84, 140), (56, 56), (196, 84)), return_tensors="pt"))
    ids = [5]
    for grid in prompt["image_grid_thw"]:
        ids += [IMAGE] * (int(grid.prod()) // 4) + [6]
    prompt["input_ids"] = torch.tensor([ids])
    prompt["attention_mask"] = torch.ones_like(prompt["input_ids"])
    prompt["mm_token_type_ids"] = (prompt["input_ids"] == IMAGE).long()
    with torch.device("meta"):
        weightless = type(model)(model.config)
    assert_describes_like(model, prompt, weightless.base_model.get_rope_index(**prompt)[0])
    assert report.verification.status == "passed"


def assert_sees_one_by_one(model, pictures, sizes):
    for photo in photos(*sizes):
        wanted = model.get_image_features(**pictures([photo], return_tensors="pt")).pooler_output
        found = manual_code("parts.md")["see_one_by_one"](pictures, [photo])["image_features"]
        torch.testing.assert_close(torch.from_numpy(found), torch.cat(wanted), atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_mistral_takes_one_picture_of_any_size_at_a_time():
    pictures = transformers.PixtralImageProcessor(size={"longest_edge": 64}, patch_size={"height": 8, "width": 8})
    vision = VISION | {"model_type": "pixtral", "image_size": 64}
    model = save("Mistral3ForConditionalGeneration", pictures, text_config=dict(TEXT), vision_config=vision)

    report = freezecli.export_onnx("tiny", "out/model.onnx")

    assert_sees_one_by_one(model, pictures, [(8, 16), (8, 64), (64, 8), (30, 50), (200, 90)])
    assert report.verification.status == "passed"


@pytest.mark.slow
def test_tiles_are_laid_out_and_shrunk_as_in_llava_onevision():
    canvases = {"image_grid_pinpoints": [[16 * rows, 16 * columns] for rows in (1, 2, 4) for columns in (1, 3, 4)]}
    pictures = transformers.LlavaOnevisionImageProcessor(size={"height": 16, "width": 16}, **canvases)
    vision = VISION | {"model_type": "siglip_vision_model", "vision_use_head": False}
    settings = {"text_config": dict(TEXT), "vision_config": vision, "video_token_id": IMAGE + 1}
    model = save("LlavaOnevisionForConditionalGeneration", pictures, **settings, **canvases)

    freezecli.export_onnx("tiny", "out/model.onnx")

    assert_sees_one_by_one(model, pictures, [(9, 9), (10, 70), (70, 10), (31, 45), (64, 64), (300, 290)])


def test_tiles_are_chosen_and_cropped_as_transformers_does():
    canvases = [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]
    sizes = torch.randint(20, 1500, (300, 2), generator=torch.Generator().manual_seed(0))

    for size in [*sizes, *torch.tensor(canvases)]:
        rows, columns = modeling_llava_next.get_anyres_image_grid_shape(size, canvases, 336)
        features = torch.arange(rows * columns * 24 * 24).view(1, 24 * rows, 24 * columns)

        assert tiles.REPLACEMENTS["get_anyres_image_grid_shape"](size, canvases, 336) == (rows, columns)
        assert tiles.REPLACEMENTS["unpad_image"](features, size).equal(modeling_llava_next.unpad_image(features, size))


def test_tokens_that_a_model_embeds_in_its_own_way_beside_a_picture():
    vision = VISION | {"vocab_size": 24, "num_visual_indicator_tokens": 2}
    settings = {"text_config": dict(TEXT), "vision_config": vision, "hidden_size": 32, "vocab_size": 40}
    model = save("Ovis2ForConditionalGeneration", visual_indicator_token_ids=[37, 38], **settings)
    pixels = torch.randn(1, 3, 16, 16)
    features = model.get_image_features(pixels).pooler_output[0]
    ids = torch.tensor([[5, 37, *[IMAGE] * len(features), 38, 6]])

    embedding = hub_blueprints(Path("tiny"), Recipe())[1].load()

    wanted = model(ids, pixels, output_hidden_states=True).hidden_states[0]
    torch.testing.assert_close(embedding(input_ids=ids, image_features=features)["inputs_embeds"], wanted)


def test_the_prefix_of_paligemma_sees_itself_though_the_file_always_has_a_cache():
    text = TEXT | {"model_type": "gemma", "head_dim": 16, "num_hidden_layers": 2}
    vision = VISION | {"model_type": "siglip_vision_model", "vision_use_head": False}
    save("PaliGemmaForConditionalGeneration", text_config=text, vision_config=vision, projection_dim=32)

    decoder = blueprint_of()

    assert "token_type_ids" in decoder.hints.sample and decoder.decoder.cache_error < 1e-4


def test_a_model_that_does_more_with_its_pictures_is_refused(monkeypatch):
    llava()
    inner = transformers.LlavaModel
    plain = inner.get_placeholder_mask
    monkeypatch.setattr(inner, "get_placeholder_mask", lambda *args, **kwargs: plain(*args, **kwargs).roll(1, 1))

    with pytest.raises(UnsupportedError, match="does more with pictures"):
        blueprint_of()


@pytest.mark.parametrize("seed", range(8))
def test_a_grid_gives_the_positions_and_windows_that_transformers_does(seed):
    chance = torch.Generator().manual_seed(seed)
    merge = 1 + seed % 3
    grid = torch.randint(1, 8, (1 + seed % 4, 3), generator=chance) * torch.tensor([1, merge, merge])

    positions = grids.REPLACEMENTS["get_vision_position_ids"](grid, merge, include_temporal=seed > 3)
    order, starts = grids.REPLACEMENTS["get_vision_window_index"](grid, merge, 3 * merge * 14, 14)

    assert positions.equal(vision_utils.get_vision_position_ids(grid, merge, include_temporal=seed > 3))
    wanted_order, wanted_starts = vision_utils.get_vision_window_index(grid, merge, 3 * merge * 14, 14)
    assert order.equal(wanted_order) and starts.equal(wanted_starts)
