"""diffusers pipelines and components as the source. They are tiny, and saved on the spot."""

import json
import string
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

import freezecli
from tests.cli.test_errors import refusal
from tests.formats.python.hub.test_sources import blueprint_of, run
from tests.support import assert_close, manual_code

diffusers = pytest.importorskip("diffusers")
pytestmark = pytest.mark.usefixtures("no_gradients")

SMALL = {"norm_num_groups": 2, "layers_per_block": 1}
CLIP = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def plain_unet():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "mid_block_type": None}
    return diffusers.UNet2DModel(sample_size=4, block_out_channels=[4], **blocks, **SMALL).eval()


def text_unet(**settings):
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=[8, 8],
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["UpBlock2D", "UpBlock2D"],
        mid_block_type=None,
        attention_head_dim=2,
        **{"cross_attention_dim": 8} | SMALL | settings,
    ).eval()


def vae():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return diffusers.AutoencoderKL(block_out_channels=[4, 4], sample_size=16, **blocks, **SMALL).eval()


def clip_text():
    words = ["<|startoftext|>", "<|endoftext|>", *string.ascii_lowercase]
    words += [f"{letter}</w>" for letter in string.ascii_lowercase]
    tokenizer = transformers.CLIPTokenizer(
        vocab={word: n for n, word in enumerate(words)}, merges=[], model_max_length=9
    )
    config = transformers.CLIPTextConfig(vocab_size=len(words), bos_token_id=0, eos_token_id=1, **CLIP)
    return {"tokenizer": tokenizer, "text_encoder": transformers.CLIPTextModel(config).eval()}


def stable_diffusion(cls=diffusers.StableDiffusionPipeline, **components):
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    pipeline = cls(vae=vae(), unet=text_unet(), scheduler=scheduler, **clip_text(), **unchecked | components)
    pipeline.save_pretrained("tiny")
    return pipeline


def names_of(report):
    return [part.name for part in report.pipeline.parts]


@pytest.mark.slow
def test_a_pipeline_is_verified_over_its_steps():
    unet = plain_unet()
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained("tiny")

    report = freezecli.export_onnx("tiny", "out/model.onnx")

    inputs = {"sample": torch.randn(3, 3, 4, 4), "timestep": torch.tensor(617)}
    assert_close(run("out/model.unet.onnx", inputs)["out_sample"], unet(**inputs).sample)
    assert report.verification.status == "passed" and report.pipeline.verification.worst.name == "images"
    assert json.loads(Path("out/scheduler/scheduler_config.json").read_text())["_class_name"] == "DDPMScheduler"


@pytest.mark.slow
def test_stable_diffusion_with_its_safety_checker():
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

    config = transformers.CLIPConfig(text_config=CLIP, vision_config=CLIP | {"image_size": 8, "patch_size": 4})
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    pipeline = stable_diffusion(safety_checker=StableDiffusionSafetyChecker(config).eval(), feature_extractor=processor)

    report = freezecli.export_onnx("tiny", "out/model.onnx")

    assert set(names_of(report)) == {"text_encoder", "unet", "vae_decoder", "vae_encoder", "safety_checker"}
    assert report.verification.status == "passed"
    prompt, latents = "a red kite", torch.randn(1, 4, 12, 8)
    ids = pipeline.tokenizer(["", prompt], padding="max_length", truncation=True, return_tensors="np")["input_ids"]
    painted = manual_code("parts.md")["paint"](ids, latents, pipeline.scheduler, pipeline.vae.config.scaling_factor, 3)
    wanted = pipeline(prompt, 24, 16, num_inference_steps=3, latents=latents, output_type="pt").images
    torch.testing.assert_close(torch.from_numpy(painted).clamp(0, 1), wanted, atol=1e-3, rtol=0)
    assert len(run("out/model.safety_checker.onnx", {"clip_input": torch.randn(5, 3, 8, 8)})["has_nsfw_concepts"]) == 5


@pytest.mark.slow
def test_a_text_encoder_gives_the_layers_that_sdxl_asks_for():
    first = clip_text()
    first["text_encoder"].config.projection_dim = 8
    second = transformers.CLIPTextModelWithProjection(first["text_encoder"].config).eval()
    extras = {"addition_time_embed_dim": 2, "projection_class_embeddings_input_dim": 20, "cross_attention_dim": 16}
    unet = text_unet(addition_embed_type="text_time", **extras)
    others = {
        "text_encoder_2": second,
        "tokenizer_2": first["tokenizer"],
        "scheduler": diffusers.EulerDiscreteScheduler(),
    }
    diffusers.StableDiffusionXLPipeline(vae=vae(), unet=unet, **first, **others).save_pretrained("tiny")

    report = freezecli.export_onnx("tiny", "out/model.onnx", parts="text_encoder_2")

    ids = torch.randint(54, (3, 9))
    found = run("out/model.text_encoder_2.onnx", {"input_ids": ids})
    assert_close(found["hidden_states_0"], second(ids, output_hidden_states=True).hidden_states[0])
    assert report.verification.status == "passed"


@pytest.mark.slow
def test_a_pipeline_that_starts_from_a_picture():
    pipeline = stable_diffusion(diffusers.StableDiffusionImg2ImgPipeline)

    report = freezecli.export_onnx("tiny", "out/model.onnx", parts="vae_encoder")

    pictures = torch.randn(3, 3, 16, 16)
    found = run("out/model.vae_encoder.onnx", {"x": pictures})["latent_dist"]
    assert_close(found, pipeline.vae.encode(pictures).latent_dist.parameters)
    assert (names_of(report), report.verification.status) == (["vae_encoder"], "passed")


@pytest.mark.slow
def test_a_diffusion_transformer_quantized_on_its_own_noise():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1, "sample_size": 8, "out_channels": 8}
    transformer = diffusers.DiTTransformer2DModel(**sizes).eval()
    diffusers.DiTPipeline(transformer, vae(), diffusers.DDIMScheduler()).save_pretrained("tiny")

    report = freezecli.export_onnx("tiny", "out/model.onnx", parts="transformer", quantize="int8")

    inputs = {"hidden_states": torch.randn(3, 4, 8, 8), "timestep": torch.tensor([5, 60, 700])}
    inputs["class_labels"] = torch.tensor([1, 999, 1000])
    found = run("out/model.transformer.onnx", inputs)["sample"]
    assert torch.cosine_similarity(found.flatten(), transformer(**inputs).sample.flatten(), 0) > 0.999
    assert report.verification.status == "passed" and report.pipeline.quantization.outputs[0].name == "images"


@pytest.mark.slow
def test_the_folder_of_one_denoiser():
    extras = {"addition_time_embed_dim": 2, "projection_class_embeddings_input_dim": 20}
    unet = text_unet(addition_embed_type="text_time", **extras)
    unet.save_pretrained("unet")

    freezecli.export_onnx("unet", "out/model.onnx")

    inputs = {"sample": torch.randn(3, 4, 4, 12), "timestep": 40, "encoder_hidden_states": torch.randn(3, 5, 8)}
    added = {"text_embeds": torch.randn(3, 8), "time_ids": torch.rand(3, 6)}
    found = run("out/model.onnx", inputs | {f"added_cond_kwargs.{name}": value for name, value in added.items()})
    assert_close(found["out_sample"], unet(**inputs, added_cond_kwargs=added).sample)


@pytest.mark.slow
def test_the_folder_of_an_autoencoder():
    model = vae()
    model.save_pretrained("vae")

    report = freezecli.export_onnx("vae", "out/model.onnx")

    latents = torch.randn(1, 4, 5, 7)
    assert_close(run("out/model.vae_decoder.onnx", {"z": latents})["sample"], model.decode(latents).sample)
    assert (names_of(report), report.verification.status) == (["vae_encoder", "vae_decoder"], "passed")


def test_a_pipeline_without_subfolders():
    diffusers.DDPMPipeline(plain_unet(), diffusers.DDPMScheduler()).save_pretrained("tiny")
    for path in list(Path("tiny").glob("*/*")):
        path.rename(Path("tiny", path.name))
        if not any(path.parent.iterdir()):
            path.parent.rmdir()

    unet = blueprint_of()

    assert unet.part == "unet" and Path("tiny/diffusion_pytorch_model.safetensors") in unet.files


def test_a_network_that_a_run_does_not_reach_is_not_left_out_in_silence():
    config = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **CLIP)
    stable_diffusion(image_encoder=transformers.CLIPVisionModelWithProjection(config))

    assert "would leave out image_encoder" in refusal(3, "export-onnx", "tiny")


def test_missing_weights_and_foreign_code_are_refused():
    diffusers.DDPMPipeline(plain_unet(), diffusers.DDPMScheduler()).save_pretrained("tiny")
    path = "tiny/unet/diffusion_pytorch_model.safetensors"
    weights = {name: value.clone() for name, value in safetensors.torch.load_file(path).items()}
    del weights["conv_in.bias"]
    safetensors.torch.save_file(weights, path)

    assert "lacks conv_in.bias" in refusal(2, "export-onnx", "tiny")

    index = json.loads(Path("tiny/model_index.json").read_text())
    Path("tiny/model_index.json").write_text(json.dumps(index | {"scheduler": ["my_schedulers", "Scheduler"]}))
    assert "--trust" in refusal(2, "export-onnx", "tiny")


def test_without_the_extra_the_message_says_what_to_install(monkeypatch):
    Path("tiny").mkdir()
    Path("tiny/model_index.json").write_text("{}")
    monkeypatch.setitem(sys.modules, "freezecli.formats.python.hub.diffusion.components", None)

    assert "[diffusers]" in refusal(2, "export-onnx", "tiny")
