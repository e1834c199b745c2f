"""A published model without freezecli: `python -m benchmarks.hub_models fetch NAME`, or `export NAME OUTPUT`.

`fetch` downloads it, so that no timed command has to, and prints its folder. `export` uses torch's exporter.
"""

import json
import sys

import huggingface_hub
import torch
import transformers

FREE = torch.export.Dim.AUTO


def export(name: str, output: str) -> None:
    """With the axes free that freezecli leaves free."""
    config = transformers.AutoConfig.from_pretrained(name)
    model = getattr(transformers, config.architectures[0]).from_pretrained(name, dtype=torch.float32).eval()
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.randn(2, 3, 224, 224)}
        axes = [0, 2, 3]
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        inputs = dict(tokenizer(["A text.", "And a longer one."], padding=True, return_tensors="pt"))
        axes = [0, 1]
    shapes = {key: dict.fromkeys(axes, FREE) for key in inputs}
    torch.onnx.export(model, (), output, kwargs=inputs, dynamic_shapes=shapes, opset_version=20, verbose=False)


if __name__ == "__main__":
    action, model_name, *outputs = sys.argv[1:]
    if action == "fetch":
        patterns = ["*.json", "*.safetensors", "*.txt"]
        print(json.dumps(huggingface_hub.snapshot_download(model_name, allow_patterns=patterns)))
    else:
        export(model_name, outputs[0])
