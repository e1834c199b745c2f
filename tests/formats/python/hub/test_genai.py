"""Each kind of model for which genai_config.json is written runs in onnxruntime-genai."""

import wave
from pathlib import Path

import numpy
import pytest
import tokenizers
import torch
import transformers
from PIL import Image

import freezecli
from tests.formats.python.hub.test_pictures import GRID, TEXT, THREE_AXES, photos
from tests.formats.python.hub.test_rotary import FACTORS
from tests.formats.python.hub.test_sidecars import beside
from tests.formats.python.hub.test_sources import saved
from tests.formats.python.hub.test_states import DECODER, MAMBA, MODELS
from tests.manual import blocks
from tests.support import assert_close

SHARING = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
WIDTHS = {"head_dim": 8, "global_head_dim": 16, "hidden_size_per_layer_input": 0}
DECODERS = {
    "LlamaForCausalLM": DECODER,
    "Lfm2ForCausalLM": MODELS["Lfm2ForCausalLM"],
    "Qwen3_5ForCausalLM": MODELS["Qwen3_5ForCausalLM"],
    "Gemma4ForCausalLM": DECODER | SHARING | WIDTHS,
}


def exported():
    genai = pytest.importorskip("onnxruntime_genai")
    freezecli.export_onnx("tiny", "out/model.onnx", runtime="onnxruntime")
    model = genai.Model("out")
    return genai, model, genai.Generator(model, genai.GeneratorParams(model))


def scores_of(generator):
    return torch.from_numpy(generator.get_logits())[0, -1]


@pytest.mark.slow
@pytest.mark.parametrize("cls", DECODERS)
def test_a_decoder_gives_the_models_scores(cls):
    model = saved(cls, **DECODERS[cls], eos_token_id=2)
    _, _, generator = exported()
    ids = torch.randint(3, 40, (12,))

    for start, stop in ((0, 9), (9, 10), (10, 11), (11, 12)):
        generator.append_tokens(ids[start:stop].numpy())
        assert_close(scores_of(generator), model(ids[None, :stop]).logits[0, -1].detach())


@pytest.mark.slow
def test_phi_3_goes_on_beyond_its_short_context():
    rotary = {"rope_parameters": {"rope_type": "longrope", **FACTORS}, "original_max_position_embeddings": 4096}
    settings = DECODER | rotary | {"num_hidden_layers": 1, "max_position_embeddings": 8192, "eos_token_id": 2}
    model = saved("Phi3ForCausalLM", **settings)
    _, _, generator = exported()

    generator.append_tokens(torch.randint(3, 40, (4095,)).numpy())
    for _ in range(4):
        generator.generate_next_token()

    ids = torch.tensor(generator.get_sequence(0)).long()[None]
    with torch.no_grad():
        assert_close(scores_of(generator), model(ids).logits[0, -1])


@pytest.mark.slow
def test_whisper_gives_the_models_scores_for_a_sound_file():
    sizes = {f"{part}_{name}": 2 for part in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    tokens = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 1}
    settings = {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "init_std": 0.3, "vocab_size": 40}
    model = saved("WhisperForConditionalGeneration", has_tokenizer=False, **sizes, **tokens, **settings)
    vocabulary = {"<|endoftext|>": 0, "<|startoftranscript|>": 1, "a": 2, "b": 3, "ab": 4}
    tokenizer = transformers.WhisperTokenizer(vocabulary, [("a", "b")], extra_special_tokens=["<|startoftranscript|>"])
    extractor = transformers.WhisperFeatureExtractor()
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained("tiny")
    samples = (8000 * torch.randn(16000)).clamp(-30000, 30000).short().numpy()
    with wave.open("sound.wav", "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    genai, loaded, generator = exported()

    processor = loaded.create_multimodal_processor()
    generator.set_inputs(processor(["<|startoftranscript|>"], audios=genai.Audios.open("sound.wav")))
    for _ in range(2):
        generator.generate_next_token()

    features = extractor(samples / numpy.float32(32768), sampling_rate=16000, return_tensors="pt").input_features
    ids = torch.tensor(generator.get_sequence(0)).long()[None]
    wanted = model(features, decoder_input_ids=ids).logits[0, -1].detach()
    # The runtime has a spectrogram of its own.
    torch.testing.assert_close(scores_of(generator), wanted, atol=1e-2, rtol=0)
    example = {}
    exec(blocks("docs/hub.md", "python")[1], example)
    text = example["transcribe"]("out", "sound.wav", "<|startoftranscript|>")
    assert text.startswith(tokenizer.decode(ids[0], skip_special_tokens=True))


MERGER = {"out_hidden_size": 32, "intermediate_size": 32}
LEARNED_PLACES = MERGER | {"num_position_embeddings": 16}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "partial_rotary_factor": 1.0}
HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "vision", "text"),
    [
        ("Qwen2VL", {"embed_dim": 32}, {}),
        ("Qwen2_5_VL", MERGER | {"window_size": 56, "fullatt_block_indexes": [1]}, {}),
        ("Qwen3VL", LEARNED_PLACES | {"deepstack_visual_indexes": [0]}, {}),
        ("Qwen3_5", LEARNED_PLACES, HYBRID),
    ],
)
def test_pictures_and_text_give_the_models_scores(family, vision, text):
    marks = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>", "<|endoftext|>"]
    vocabulary = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *marks]
    numbers = {word: number for number, word in enumerate(vocabulary)}
    tokenizer = transformers.Qwen2Tokenizer(numbers, [], extra_special_tokens=marks)
    pictures = transformers.Qwen2VLImageProcessor(size={"shortest_edge": 56 * 56, "longest_edge": 168 * 168})
    text = TEXT | THREE_AXES | {"head_dim": 16, "num_hidden_layers": 2, "vocab_size": 264, "eos_token_id": 260} | text
    tokens = {"vision_start_token_id": 256, "image_token_id": 257, "vision_end_token_id": 258, "video_token_id": 259}
    model = saved(f"{family}ForConditionalGeneration", text_config=text, vision_config=GRID | vision, **tokens)
    for each in (tokenizer, pictures):
        each.save_pretrained("tiny")
    shown = photos((84, 140), (168, 56))  # the runtime would resize others, and round in its own way
    for name, photo in zip(("0.png", "1.png"), shown, strict=True):
        Image.fromarray(photo).save(name)
    genai, runtime, generator = exported()

    prompt = f"a {''.join(marks[:3])} b {''.join(marks[:3])} c"
    generator.set_inputs(runtime.create_multimodal_processor()(prompt, images=genai.Images.open("0.png", "1.png")))
    for _ in range(3):
        generator.generate_next_token()

    ids = torch.tensor(generator.get_sequence(0)).long()[None]
    with torch.no_grad():
        wanted = model(ids, mm_token_type_ids=(ids == 257).long(), **pictures(shown, return_tensors="pt")).logits[0, -1]
    assert_close(scores_of(generator), wanted)


def test_a_model_without_attention_gets_no_config():
    saved("MambaForCausalLM", **MAMBA)

    assert "keys and values" in beside(runtime="onnxruntime")
    assert not Path("out/genai_config.json").exists()
