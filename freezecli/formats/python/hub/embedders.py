"""Read a folder of sentence-transformers, whose modules.json lists a transformer and the stages after it."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from freezecli.base.errors import UnsupportedError, UsageError, cause_of
from freezecli.formats.python.hub import stages
from freezecli.formats.python.hub.caching import Forward
from freezecli.formats.python.hub.checkpoint import CONFIG, MODULES, Checkpoint

LIBRARY = "sentence_transformers."
SETTINGS = "config_sentence_transformers.json"
# Early releases named the file for the architecture, as in sentence_roberta_config.json.
TRANSFORMER_SETTINGS = ("sentence_bert_config.json", "sentence_*_config.json")
# By the transformer's class: its task unless its settings name one.
TRANSFORMERS = {"Transformer": "feature-extraction", "MLMTransformer": "fill-mask"}
# Options for loading a model that leave its results in float32 as they are.
IDLE_OPTIONS = {"dtype", "torch_dtype", "attn_implementation", "trust_remote_code", "add_pooling_layer"}
WITHOUT_STAGES = "`--task feature-extraction` writes its transformer alone."


@dataclass(frozen=True)
class Head:
    task: str  # as --task names it
    output: str  # of the transformer
    feature: str  # the name under which the stages get that output


# By the task as sentence-transformers names it.
HEADS = {
    "feature-extraction": Head("feature-extraction", "last_hidden_state", stages.TOKENS),
    "fill-mask": Head("fill-mask", "logits", stages.TOKENS),
    "sequence-classification": Head("text-classification", "logits", stages.SCORES),
    "text-generation": Head("text-generation", "logits", "causal_logits"),
}


@dataclass(frozen=True)
class Row:
    """An entry of modules.json."""

    kind: str
    path: str

    @property
    def class_name(self) -> str:
        """Empty unless the class is the library's own, whose module differs from release to release."""
        if not self.kind.startswith(LIBRARY):
            return ""
        return self.kind.rpartition(".")[2]


@dataclass(frozen=True)
class Embedder:
    head: Head
    config_changes: dict[str, Any]
    stages: nn.ModuleList
    default_prompt: str
    # The library's own files, by their names beside an output.
    files: dict[str, Path]

    @property
    def task(self) -> str:
        return self.head.task

    @property
    def excludes_prompts(self) -> bool:
        return any(isinstance(stage, stages.Pooling) and not stage.include_prompt for stage in self.stages)

    def forward(self, model: Any, settings: dict[str, bool]) -> Forward:
        """The stages become a submodule of the transformer, whose own modules thus keep their paths."""
        transform = model.forward
        model.add_module("embedder_stages", copy.deepcopy(self.stages))

        def embed(**inputs: Tensor) -> dict[str, Tensor]:
            arguments = {name: value for name, value in inputs.items() if name != stages.PROMPT_LENGTH}
            outputs = transform(**arguments, **settings, return_dict=True)
            first = outputs[self.head.output]
            features = inputs | {self.head.feature: first}
            if outputs.get("hidden_states"):
                features[stages.ALL_LAYERS] = torch.stack(outputs["hidden_states"])
            for stage in model.embedder_stages:
                features |= stage(features)
            results = {}
            if "last_hidden_state" in outputs:
                results["last_hidden_state"] = outputs["last_hidden_state"]
            if self.head.output == "logits":
                results["logits"] = first
            for name in (stages.SENTENCE, stages.SCORES):
                # A cross-encoder's scores may be just its logits.
                if name in features and features[name] is not results.get("logits"):
                    results[name] = features[name]
            is_pooled = stages.SENTENCE in features or stages.SCORES in features
            if not is_pooled and features.get(stages.TOKENS, first) is not first:
                results[stages.TOKENS] = features[stages.TOKENS]
            return results

        return embed


def find_embedder(checkpoint: Checkpoint, task: str | None) -> tuple[Checkpoint, Embedder | None]:
    """The transformer's files, and the embedder unless there is none or the task asks for something else."""
    if not checkpoint.fetch(MODULES):
        return checkpoint, None
    rows = _read_rows(checkpoint)
    transformer = checkpoint.within(rows[0].path)
    try:
        embedder = _read_embedder(checkpoint, rows)
    except UnsupportedError:
        if task and transformer.fetch(CONFIG):
            return transformer, None
        raise
    if task and task != embedder.task:
        return transformer, None
    return transformer, embedder


def _read_rows(checkpoint: Checkpoint) -> list[Row]:
    hint = "Save the model again with sentence-transformers."
    rows = []
    try:
        for entry in json.loads((checkpoint.root / MODULES).read_bytes()):
            path = PurePosixPath(entry["path"].replace("\\", "/"))
            if path.is_absolute() or ".." in path.parts or ":" in str(path):
                raise UsageError(f"{MODULES} of {checkpoint.name} names a folder outside the model: {path}", hint)
            rows.append(Row(str(entry["type"]), "/".join(path.parts)))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UsageError(f"{MODULES} of {checkpoint.name} is no list of stages: {cause_of(error)}", hint) from error
    if not rows:
        raise UsageError(f"{MODULES} of {checkpoint.name} lists no stage", hint)
    return rows


def _read_embedder(checkpoint: Checkpoint, rows: list[Row]) -> Embedder:
    first, *later = rows
    if first.class_name not in TRANSFORMERS:
        hint = "Write a function that builds it, and name that as net.py:function with --input."
        raise _cannot_write(checkpoint, first, "only a Transformer can come first", hint)
    transformer = checkpoint.within(first.path)
    own_files = transformer.fetch(*TRANSFORMER_SETTINGS)
    own = transformer.settings(own_files[0].name) if own_files else {}
    if options := sorted((own.get("model_args") or own.get("model_kwargs") or {}).keys() - IDLE_OPTIONS):
        raise _cannot_write(checkpoint, first, f"it loads its model with the option '{options[0]}'")
    config_changes = dict(own.get("config_args") or own.get("config_kwargs") or {})

    files = {path.name: path for path in [*checkpoint.fetch(MODULES, SETTINGS), *own_files]}
    built = nn.ModuleList()
    for row in later:
        stage, read = _read_stage(checkpoint, row)
        built.append(stage)
        files |= {f"{row.path}/{path.name}": path for path in read}
    settings = checkpoint.settings(SETTINGS)
    if settings.get("truncate_dim"):
        built.append(stages.Truncation(settings["truncate_dim"]))
    prompt = (settings.get("prompts") or {}).get(settings.get("default_prompt_name")) or ""
    return Embedder(_head_of(checkpoint, first, own), config_changes, built.eval(), prompt, files)


def _head_of(checkpoint: Checkpoint, row: Row, settings: dict[str, Any]) -> Head:
    task = settings.get("transformer_task", TRANSFORMERS[row.class_name])
    if task not in HEADS:
        raise _cannot_write(checkpoint, row, f"its task '{task}' is unknown")
    head = HEADS[task]
    outputs = []
    for modality, call in (settings.get("modality_config") or {}).items():
        output = call.get("method_output_name")
        if call.get("method") != "forward" or not isinstance(output, str):
            raise _cannot_write(checkpoint, row, f"it takes {output} of {call.get('method')}() for {modality}")
        outputs.append(output)
    if len(set(outputs)) > 1:
        raise _cannot_write(checkpoint, row, "it takes another output for each kind of input")
    if not outputs:
        return head
    return Head(head.task, outputs[0], settings.get("module_output_name") or head.feature)


def _read_stage(checkpoint: Checkpoint, row: Row) -> tuple[nn.Module, list[Path]]:
    """The stage with its weights, and the files that hold it."""
    if row.class_name not in stages.STAGES:
        raise _cannot_write(checkpoint, row, f"the stages that can are {', '.join(stages.STAGES)}")
    folder = checkpoint.within(row.path)
    # The config of a stage without a folder would be the transformer's.
    read = folder.fetch(CONFIG) if row.path else []
    settings = folder.settings(CONFIG) if read else {}
    if not read and row.class_name not in ("Normalize", "Dropout"):
        raise UsageError(f"{checkpoint.name} lacks {row.path}/{CONFIG}", "Fetch or save the whole model again.")
    if "word_embedding_dimension" in settings:
        settings["embedding_dimension"] = settings.pop("word_embedding_dimension")
    try:
        stage = stages.STAGES[row.class_name](**settings)
    except (TypeError, ValueError) as error:
        raise _cannot_write(checkpoint, row, cause_of(error)) from error
    if stage.state_dict():
        read.append(_load_weights(stage, folder))
    return stage, read


def _load_weights(stage: nn.Module, folder: Checkpoint) -> Path:
    found = folder.fetch("model.safetensors") or folder.fetch("pytorch_model.bin")
    if not found:
        raise UsageError(f"{folder.name} has no weights in {folder.subfolder}", "Fetch or save the whole model again.")
    [path] = found
    with folder.explaining_failures(f"{folder.subfolder}/{path.name} of "):
        if path.suffix == ".safetensors":
            weights = safetensors.torch.load_file(path)
        else:
            weights = torch.load(path, map_location="cpu", weights_only=True)
        stage.load_state_dict(weights)
    return path


def _cannot_write(checkpoint: Checkpoint, row: Row, reason: str, hint: str = WITHOUT_STAGES) -> UnsupportedError:
    place = f" in {row.path}" if row.path else ""
    return UnsupportedError(f"the stage {row.kind}{place} of {checkpoint.name} cannot be written: {reason}", hint)
