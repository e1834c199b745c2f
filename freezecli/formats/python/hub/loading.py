"""Find a model's files, on the hub or in a folder, and load it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub import errors as hub_errors

from freezecli.base.errors import UsageError, cause_of, is_out_of_memory
from freezecli.base.names import did_you_mean
from freezecli.base.origins import hub_name


@dataclass(frozen=True)
class Checkpoint:
    name: Path  # as the user gave it
    folder: Path
    # What `from_pretrained` takes. With the commit, it downloads into that folder even if the branch moves.
    place: str
    options: dict[str, Any]

    def load(self, cls: Any, **options: Any) -> Any:
        return cls.from_pretrained(self.place, **self.options, **options)

    def optional(self, class_name: str) -> Any:
        """A tokenizer or a processor, or None if the files or the libraries for it are missing."""
        with contextlib.suppress(Exception):
            return self.load(getattr(transformers, class_name))
        return None


def find_checkpoint(name: Path, *, trust: bool) -> Checkpoint:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options = {"trust_remote_code": trust}
    if (hub := hub_name(name)) is None:
        return Checkpoint(name, name, str(name), options)
    folder = _download_config(name, *hub).parent
    return Checkpoint(name, folder, hub[0], options | {"revision": folder.name})


def _download_config(name: Path, repository: str, revision: str | None) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(repository, "config.json", revision=revision))
    except hub_errors.GatedRepoError as error:
        hint = "Accept its terms on its page, and then run `hf auth login` or set HF_TOKEN."
        raise UsageError(f"{name} is gated", hint) from error
    except hub_errors.RevisionNotFoundError as error:
        raise UsageError(f"{repository} has no revision '{revision}'", "Name a branch, a tag or a commit.") from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        hint = "Check the spelling of hf:OWNER/NAME. A private model needs `hf auth login` or HF_TOKEN."
        raise UsageError(f"the hub has no model {repository}", hint) from error
    except hub_errors.LocalEntryNotFoundError as error:
        hint = "Check the name, the connection and HF_HUB_OFFLINE, or name a folder that holds the model."
        raise UsageError(f"{name} is not in the cache, and the hub is offline or refuses to send it", hint) from error
    except hub_errors.EntryNotFoundError as error:
        raise UsageError(f"{name} has no config.json", "Check its name. It must be a transformers model.") from error
    except OSError as error:
        raise UsageError(f"cannot download {name}: {cause_of(error)}", "Check its name, and try again.") from error


@dataclass(frozen=True)
class Loaded:
    model: Any
    # Weights that the checkpoint lacks. They are NaN, so that a result which depends on one shows it.
    untrained: list[str]
    warnings: list[str]


def load_model(checkpoint: Checkpoint, task: str | None) -> Loaded:
    """The model in float32."""
    with _explaining_failures(checkpoint):
        config = checkpoint.load(transformers.AutoConfig)
        model, missing = _load(checkpoint, _class_for_task(config, task) if task else _named_class(config))
        head = {name for name, _ in model.named_parameters() if not name.startswith(f"{model.base_model_prefix}.")}
        if task or model.base_model is model or not head or not head <= set(missing):
            return Loaded(model, missing, [])
        # Many sentence embedders still name the class that they were pretrained as.
        warning = f"{checkpoint.name} has no weights for the head of {type(model).__name__}, so it is left out"
        return Loaded(*_load(checkpoint, transformers.AutoModel), [warning])


def _load(checkpoint: Checkpoint, cls: Any) -> tuple[Any, list[str]]:
    model, report = checkpoint.load(cls, dtype=torch.float32, output_loading_info=True)
    missing, weights = sorted(report["missing_keys"]), model.state_dict()
    for name in missing:
        if weights[name].is_floating_point():
            weights[name].fill_(torch.nan)
    return model.eval(), missing


@contextlib.contextmanager
def _explaining_failures(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, UsageError) or is_out_of_memory(error):
            raise
        if "trust_remote_code" in str(error):
            raise UsageError(f"{checkpoint.name} needs its own code", "If you trust it, add --trust.") from error
        if isinstance(error, ImportError):
            cause = cause_of(error).partition(". ")[0]
            raise UsageError(f"cannot load {checkpoint.name}: {cause}", "Install that library.") from error
        hint = "Check that its files are whole, and that this transformers knows its architecture."
        raise UsageError(f"cannot load {checkpoint.name}: {cause_of(error)}", hint) from error


def _named_class(config: Any) -> Any:
    for name in config.architectures or ():
        own = [auto for auto, code in getattr(config, "auto_map", {}).items() if str(code).endswith(f".{name}")]
        if cls := getattr(transformers, own[0] if own else name, None):
            return cls
    # timm's configs name no class, only a number of labels.
    is_classifier = config.model_type == "timm_wrapper" and config.num_labels
    return transformers.AutoModelForImageClassification if is_classifier else transformers.AutoModel


def _class_for_task(config: Any, task: str) -> Any:
    """The tasks are those of transformers' pipelines."""
    from transformers.pipelines import SUPPORTED_TASKS, TASK_ALIASES

    heads = {name: entry["pt"] for name, entry in SUPPORTED_TASKS.items()}
    heads |= {alias: heads[name] for alias, name in TASK_ALIASES.items()}
    heads["text2text-generation"] = (transformers.AutoModelForSeq2SeqLM,)
    heads["question-answering"] = (transformers.AutoModelForQuestionAnswering,)
    if task not in heads:
        raise UsageError(
            f"unknown task '{task}'", f"{did_you_mean(task, list(heads))}Tasks: {', '.join(sorted(heads))}."
        )
    for auto in heads[task]:
        with contextlib.suppress(ValueError), torch.device("meta"):
            auto.from_config(config)
            return auto
    raise UsageError(f"a {config.model_type} model has no head for {task}", "Choose another --task, or leave it out.")
