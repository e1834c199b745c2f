"""Generate with transformers, give the same tokens to the written files, and compare the scores of each step.

Nothing here comes from freezecli: the files are driven as the manual tells a user to.
"""

from pathlib import Path
from typing import Any

import numpy
import onnxruntime
import torch
from torch import Tensor

from sweep.media import TYPE_INPUTS, accepted_by

STEPS = 5
TOLERANCE = 1e-3
Feeds = dict[str, Any]


class WrongError(Exception):
    """The files answer, and not as the model does."""


def two_texts(model: Any) -> Feeds:
    """One of them is padded."""
    ids = torch.randint(10, 90, (2, 11), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(ids)
    if model.config.is_encoder_decoder:
        mask[1, -3:] = 0
    else:
        mask[1, :3] = 0
    return {"input_ids": ids * mask, "attention_mask": mask}


def generated(model: Any, prompt: Feeds) -> Any:
    options = {"do_sample": False, "num_beams": 1, "max_new_tokens": STEPS, "min_new_tokens": STEPS}
    result = model.generate(**prompt, **options, output_logits=True, return_dict_in_generate=True)
    if any(logits.isnan().any() for logits in result.logits):
        raise ValueError("it generates NaN")
    return result


def judge(model: Any, prompt: Feeds, wanted: Any, output: Path) -> None:
    if output.exists():
        decoder, feeds, embed = _open(output), dict(prompt), None
    elif output.with_suffix(".encoder.onnx").exists():
        decoder, embed = _open(output.with_suffix(".decoder.onnx")), None
        feeds = _run(_open(output.with_suffix(".encoder.onnx")), prompt)
        feeds["encoder_attention_mask"] = prompt.get("attention_mask")
        feeds["input_ids"] = wanted.sequences[:, :-STEPS]
    else:
        decoder, feeds = _open(output.with_suffix(".decoder.onnx")), dict(prompt)
        embed = _Embedding(output, prompt)
    ids = feeds["input_ids"]
    mask = torch.ones_like(ids)
    if not model.config.is_encoder_decoder:
        mask = prompt["attention_mask"]
    cache = _empty_cache(decoder, len(ids), feeds)
    positions = _positions(model, prompt, mask, decoder)
    for step in range(STEPS):
        feeds |= cache | {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        if embed:
            feeds |= embed(ids)
        results = _run(decoder, feeds)
        _compare(results["logits"][:, -1], wanted.logits[step], step)
        cache = {name: results[name.replace("past_key_values", "present")] for name in cache}
        token = wanted.sequences[:, step - STEPS, None]
        position = positions[..., -1:] + 1
        mask = torch.cat([mask, torch.ones_like(token)], 1)
        for name in feeds.keys() & TYPE_INPUTS:
            feeds[name] = torch.cat([feeds[name], torch.zeros_like(token)], 1)
        if cache:
            ids, positions = token, position
        else:
            ids, positions = torch.cat([ids, token], 1), torch.cat([positions, position], -1)


class _Embedding:
    """The picture and the sound go with the first call."""

    def __init__(self, output: Path, prompt: Feeds) -> None:
        self._session = _open(output.with_suffix(".embedding.onnx"))
        self._features: Feeds = {}
        if "pixel_values" in prompt:
            vision = _open(output.with_suffix(".vision.onnx"))
            pixels = prompt["pixel_values"]
            whole = torch.ones(pixels.shape[:-3] + pixels.shape[-2:], dtype=torch.bool)
            self._features |= _run(vision, {"pixel_attention_mask": whole} | prompt)
        if output.with_suffix(".audio.onnx").exists():
            self._features |= _run(_open(output.with_suffix(".audio.onnx")), prompt)

    def __call__(self, ids: Tensor) -> Feeds:
        results = _run(self._session, {"input_ids": ids} | self._features)
        self._features = {name: value[:0] for name, value in self._features.items()}
        return results


def _positions(model: Any, prompt: Feeds, mask: Tensor, decoder: Any) -> Tensor:
    ranks = {value.name: len(value.shape) for value in decoder.get_inputs()}
    positions: Tensor = (mask.cumsum(1) - 1).clamp_min(0)
    if ranks.get("position_ids") == 3:
        place_tokens = model.base_model.get_rope_index
        positions = place_tokens(**accepted_by(place_tokens, prompt))[0]
    return positions


def _empty_cache(decoder: Any, batch: int, given: Feeds) -> Feeds:
    cache = {}
    for value in decoder.get_inputs():
        if value.name.startswith("past_key_values") and value.name not in given:
            sizes = [size if isinstance(size, int) else 0 for size in value.shape[1:]]
            cache[value.name] = numpy.zeros([batch, *sizes], "int64" if "int64" in value.type else "float32")
    return cache


def _compare(found: Any, wanted: Tensor, step: int) -> None:
    scale = float(wanted[wanted.abs() < 1e30].abs().mean())
    if found.shape != wanted.shape or not numpy.allclose(found, wanted, rtol=TOLERANCE, atol=TOLERANCE * scale):
        raise WrongError(f"the scores of token {step + 1} differ")


def _open(path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def _run(session: Any, feeds: Feeds) -> Feeds:
    results = session.run(None, {value.name: numpy.asarray(feeds[value.name]) for value in session.get_inputs()})
    return dict(zip([value.name for value in session.get_outputs()], results, strict=True))
