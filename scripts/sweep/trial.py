"""Try one architecture: build it, save it, export the folder with no flags, and judge the files."""

import enum
import os
import resource
import signal
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers.models.auto import modeling_auto

import freezecli
from freezecli.base.errors import FreezeError, cause_of
from sweep import judging, media
from sweep.tiny import tiny_model

CAUSAL, SEQUENCES, PICTURES = "causal", "sequence-to-sequence", "image-text"
CLASS_NAMES = {
    CAUSAL: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    SEQUENCES: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    PICTURES: modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}


class Verdict(enum.StrEnum):
    RIGHT = "right"
    WRONG = "wrong"
    REFUSED = "refused"
    CRASHED = "crashed"
    TOO_SLOW = "too slow"
    UNJUDGED = "not judged"
    NO_MODEL = "no tiny model"
    NOT_RUN = "not run"


@dataclass(frozen=True)
class Architecture:
    kind: str
    model_type: str
    class_name: str

    @property
    def key(self) -> str:
        """A class may be listed under several names. It is tried once, or also for text if it can take pictures."""
        if self.kind != PICTURES and self.class_name in CLASS_NAMES[PICTURES].values():
            return f"{self.class_name}-{self.kind}"
        return self.class_name


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    detail: str = ""
    torch_release: str = torch.__version__.partition("+")[0]


def architectures() -> list[Architecture]:
    return [Architecture(kind, *names) for kind, mapping in CLASS_NAMES.items() for names in mapping.items()]


def try_apart(architecture: Architecture, logs: Path, seconds: int, *, exports: bool) -> tuple[Outcome, float]:
    """In a fork, which need import nothing again and can be stopped. Also returns its CPU seconds."""
    with tempfile.TemporaryDirectory() as folder, (logs / f"{architecture.key}.txt").open("w") as log:
        answer = Path(folder, "outcome")
        child = os.fork()
        if not child:
            try:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 5))
                outcome = try_here(architecture, Path(folder), exports=exports)
                answer.write_text(f"{outcome.verdict}\n{outcome.detail.replace(folder + '/', '')}")
            finally:
                os._exit(0)
        _, status, usage = os.wait4(child, 0)
        if answer.exists():
            verdict, _, detail = answer.read_text().partition("\n")
            outcome = Outcome(Verdict(verdict), detail)
        elif os.waitstatus_to_exitcode(status) == -signal.SIGXCPU:
            outcome = Outcome(Verdict.TOO_SLOW, f"stopped after {seconds} CPU seconds")
        else:
            outcome = Outcome(Verdict.CRASHED, "the process died")
    return outcome, usage.ru_utime + usage.ru_stime


@torch.no_grad()
def try_here(architecture: Architecture, folder: Path, *, exports: bool = True) -> Outcome:
    saved, output = folder / "model", folder / "out" / "model.onnx"
    try:
        built = tiny_model(architecture.class_name)
        built.save_pretrained(saved)
        model = type(built).from_pretrained(saved).eval()
        prompt = media.prompt_with_media(model, saved, has_picture=_sees(architecture, model))
        prompt = prompt or judging.two_texts(model)
        wanted = judging.generated(model, prompt)
    except Exception as error:  # whatever transformers raises when sizes do not fit
        return _failure(Verdict.NO_MODEL, error)
    if not exports:
        return Outcome(Verdict.NOT_RUN)
    try:
        with torch.enable_grad():
            freezecli.export_onnx(saved, output)
    except FreezeError as error:
        return _failure(Verdict.REFUSED, error)
    except Exception as error:  # any other is a fault of freezecli's
        return _failure(Verdict.CRASHED, error)
    return _judged(model, prompt, wanted, output)


def _sees(architecture: Architecture, model: Any) -> bool:
    if architecture.kind != PICTURES and getattr(model.config, "vision_config", True) is None:
        return False
    return architecture.class_name in CLASS_NAMES[PICTURES].values()


def _judged(model: Any, prompt: judging.Feeds, wanted: Any, output: Path) -> Outcome:
    try:
        judging.judge(model, prompt, wanted, output)
    except judging.WrongError as error:
        return _failure(Verdict.WRONG, error)
    except Exception as error:  # onnxruntime's if a file rejects the call, and KeyError for an input that is unknown
        return _failure(Verdict.UNJUDGED, error)
    return Outcome(Verdict.RIGHT)


def _failure(verdict: Verdict, error: Exception) -> Outcome:
    traceback.print_exception(error)
    if isinstance(error, FreezeError):
        return Outcome(verdict, error.message.splitlines()[0])
    return Outcome(verdict, cause_of(error))
