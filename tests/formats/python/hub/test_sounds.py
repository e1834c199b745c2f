"""Decoders with a tower for sounds. The loop of the manual must generate as transformers does, from unseen sounds."""

import numpy
import pytest
import transformers

import freezecli
from tests.formats.python.hub.test_pictures import IMAGE, TEXT, assert_responds_like, tokenizer
from tests.support import manual_code

AUDIO = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16, "num_mel_bins": 20}


@pytest.mark.slow
def test_qwen2_audio_through_its_processor():
    marks = {"audio_token": "<image>", "audio_bos_token": "<start>", "audio_eos_token": "<end>"}
    template = "{% for part in messages[0].content %}{{ part.text or '<start><image><end>' }} {% endfor %}"
    extractor = transformers.WhisperFeatureExtractor(feature_size=20, chunk_length=2)
    processor = transformers.Qwen2AudioProcessor(extractor, tokenizer(**marks), template)
    audio = AUDIO | {"max_source_positions": 100, "initializer_range": 0.3}
    config = transformers.Qwen2AudioConfig(audio_config=audio, text_config=dict(TEXT), audio_token_index=IMAGE)
    model = transformers.Qwen2AudioForConditionalGeneration(config).eval().requires_grad_(False)
    for each in (model, processor):
        each.save_pretrained("tiny")

    report = freezecli.export_onnx("tiny", "out/model.onnx")

    sounds = [numpy.random.default_rng(0).normal(0, 0.1, length) for length in (5000, 21000)]
    prompt = processor(text="the <image> and <image> was", audio=sounds, sampling_rate=16000, return_tensors="pt")
    assert_responds_like(model, prompt, manual_code("parts.md")["Part"]("audio")(prompt))
    assert [part.name for part in report.pipeline.parts] == ["audio", "embedding", "decoder"]
    assert (report.verification.status, report.pipeline.verification.inputs_from) == ("passed", "from its processor")
