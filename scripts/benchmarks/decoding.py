"""Judge a decoder's ONNX files on text from Python's own manual. Without freezecli.

`python -m benchmarks.decoding texts FILE` writes paragraphs to calibrate on.
`python -m benchmarks.decoding race NAME FILE...` prints each file's size, divergence on other paragraphs, and speed.
"""

import json
import pydoc_data.topics
import sys
import time
from pathlib import Path
from typing import Any

import numpy
import onnxruntime
import torch
import transformers

JUDGED = slice(20, 60)
CALIBRATED = slice(100, 200)
ROWS = 4
LENGTH = 128
PROMPT = 64
TIMED_TOKENS = 32
ROUNDS = 9


def paragraphs() -> list[str]:
    """Those of prose, rather than of code or tables."""
    parts = [" ".join(part.split()) for topic in pydoc_data.topics.topics.values() for part in topic.split("\n\n")]
    return list(dict.fromkeys(part for part in parts if len(part) > 250 and part.count(" ") > len(part) / 7))


class Decoder:
    def __init__(self, path: str, config: Any) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(path, options)
        self._inputs = [value.name for value in self._session.get_inputs()]
        self._outputs = [value.name for value in self._session.get_outputs()]
        self._heads = config.num_key_value_heads
        self._width = config.hidden_size // config.num_attention_heads

    def step(self, ids: Any, start: int, earlier: dict[str, Any]) -> dict[str, Any]:
        """The results for the tokens from `start` on. `earlier` are those of the step before."""
        positions = numpy.tile(numpy.arange(start, ids.shape[1]), (len(ids), 1))
        given = {"input_ids": ids[:, start:], "attention_mask": numpy.ones_like(ids), "position_ids": positions}
        given |= {name.replace("present", "past_key_values"): value for name, value in earlier.items()}
        empty = numpy.zeros((len(ids), self._heads, 0, self._width), numpy.float32)
        results = self._session.run(None, {name: given.get(name, empty) for name in self._inputs})
        return dict(zip(self._outputs, results, strict=True))

    def tokens_a_second(self, ids: Any) -> float:
        results = self.step(ids[:1, :PROMPT], 0, {})
        started = time.thread_time()
        for start in range(PROMPT, PROMPT + TIMED_TOKENS):
            results = self.step(ids[:1, : start + 1], start, results)
        return TIMED_TOKENS / (time.thread_time() - started)


def race(name: str, *paths: str) -> list[dict[str, float]]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenized = transformers.AutoTokenizer.from_pretrained(name)(" ".join(paragraphs()[JUDGED]), return_tensors="pt")
    ids = tokenized.input_ids[0, : ROWS * LENGTH].view(ROWS, LENGTH)
    wanted = model(ids).logits.log_softmax(-1)
    decoders = [Decoder(path, model.config) for path in paths]
    rounds = [[decoder.tokens_a_second(ids.numpy()) for decoder in decoders] for _ in range(ROUNDS)]
    figures = []
    for path, decoder, speeds in zip(map(Path, paths), decoders, zip(*rounds, strict=True), strict=True):
        found = torch.from_numpy(decoder.step(ids.numpy(), 0, {})["logits"]).log_softmax(-1)
        divergence = float((wanted.exp() * (wanted - found)).sum(-1).mean())
        megabytes = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*")) / 1e6
        figures.append({"megabytes": megabytes, "divergence": divergence, "speed": max(speeds)})
    return figures


if __name__ == "__main__":
    if sys.argv[1] == "texts":
        Path(sys.argv[2]).write_text("\n".join(paragraphs()[CALIBRATED]), encoding="utf-8")
    else:
        with torch.no_grad():
            print(json.dumps(race(*sys.argv[2:])))
