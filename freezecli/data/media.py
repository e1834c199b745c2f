"""Decode pictures and sounds. Their libraries are an extra, and are imported when a file needs them."""

import contextlib
import importlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import numpy

from freezecli.base.errors import UsageError, cause_of

MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by the number of channels


def check_picture(path: Path) -> None:
    """Reads only the header, so that a file which is no picture is named before anybody waits."""
    image = _library("PIL.Image", "pictures")
    with _naming(path, "picture", image.DecompressionBombError):
        image.open(path).close()


def read_picture(path: Path, channels: int, size: tuple[int, int] | None = None) -> numpy.ndarray:
    """Upright, as uint8 of shape [height, width, channels]. With a height and a width, its middle is scaled to them."""
    image = _library("PIL.Image", "pictures")
    operations = _library("PIL.ImageOps", "pictures")
    if channels not in MODES:
        hint = "Give its inputs as .npz files instead."
        raise UsageError(f"the model takes pictures of {channels} channels, which {path} cannot give", hint)
    with _naming(path, "picture", image.DecompressionBombError), image.open(path) as stored:
        picture = operations.exif_transpose(stored)
        if picture.mode.startswith("I"):  # 16 bits, which `convert` would clip
            picture = image.fromarray((numpy.asarray(picture) / 257).round().clip(0, 255).astype(numpy.uint8))
        if picture.mode == "P":
            picture = picture.convert("RGBA")  # any other way warns of a transparent colour
        picture = picture.convert(MODES[channels])
        if size:
            picture = operations.fit(picture, size[::-1], image.Resampling.BILINEAR)
        return numpy.atleast_3d(numpy.array(picture))


def check_sound(path: Path) -> None:
    soundfile = _library("soundfile", "sounds")
    with _naming(path, "sound", soundfile.SoundFileError):
        if not soundfile.info(path).frames:
            raise ValueError("it is empty")


def read_sound(path: Path, rate: int, most_seconds: float) -> numpy.ndarray:
    """Its beginning, in one channel of float32 at this rate."""
    soundfile = _library("soundfile", "sounds")
    with _naming(path, "sound", soundfile.SoundFileError), soundfile.SoundFile(path) as file:
        own_rate = file.samplerate
        sound: numpy.ndarray = file.read(int(most_seconds * own_rate), dtype="float32", always_2d=True).mean(1)
    if own_rate != rate:
        sound = _library("soxr", "sounds").resample(sound, own_rate, rate)
    return sound


def _library(name: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        hint = "Install freezecli with its extra, as in `pip install '.[data]'`."
        raise UsageError(f"reading {purpose} needs {name.partition('.')[0]}: {cause_of(error)}", hint) from error


@contextlib.contextmanager
def _naming(path: Path, kind: str, own_error: type[Exception]) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SyntaxError, own_error) as error:  # Pillow has SyntaxError for a broken PNG
        raise UsageError(f"cannot read the {kind} {path}: {cause_of(error)}", "Mend it, or move it away.") from error
