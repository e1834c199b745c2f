"""Say where in a model's code something failed, and what its user can do."""

import sysconfig
import traceback
from pathlib import Path

import sympy
import torch

from freezecli.base.errors import UnsupportedError, cause_of
from freezecli.base.installed import is_installed

# No model's code lies here.
MACHINERY = (*torch.__path__, *sympy.__path__, Path(__file__).parents[2])
# By a word in the error's class or text: what goes wrong, and how the author of the line can mend it.
CAUSES = {
    "DataDependent": ("A tensor's values steer Python there.", "Use torch.where or torch.cond."),
    "numpy": ("The model leaves torch there.", "Write that step with torch's operators."),
}
OTHER_CAUSE = ("torch.export cannot record that step.", "Write it in another way.")
FOR_A_LIBRARY = "Look for a setting of {library} that avoids it, or name a class of your own that stops short of it."
TRY_FIXED = "Fixed sizes in --input may help too."


def capture_error(name: Path, error: Exception, *, has_free_axes: bool) -> UnsupportedError:
    described = f"{type(error)} {error}"
    cause, remedy = next((advice for word, advice in CAUSES.items() if word in described), OTHER_CAUSE)
    frames = _models_frames(error)
    if not frames:
        remedy = ""
    elif is_installed(frames[-1].filename):
        remedy = FOR_A_LIBRARY.format(library=_library_of(frames[-1].filename))
    sentences = [cause, remedy]
    if has_free_axes and cause == OTHER_CAUSE[0]:
        sentences.append(TRY_FIXED)
    problem = cause_of(error)
    if "DataDependent" in described:  # torch's words are about its own symbols
        problem = "it depends on data"
    message = f"cannot capture {name}: {problem}{place_of(error)}"
    return UnsupportedError(message, " ".join(filter(None, sentences)), place=place_of(error).removeprefix(", at "))


def place_of(error: BaseException) -> str:
    """To follow a message: the user's last line on the way to an error, and a library's if it went on there."""
    frames = _models_frames(error)
    if not frames:
        return ""
    own = [frame for frame in frames if not is_installed(frame.filename)]
    if own and own[-1] is not frames[-1]:
        return f", at {_quoted(own[-1])}, which leads to {_quoted(frames[-1])}"
    return f", at {_quoted(frames[-1])}"


def _quoted(frame: traceback.FrameSummary) -> str:
    return f"{Path(frame.filename).name}:{frame.lineno}: `{frame.line}`"


def _models_frames(error: BaseException) -> list[traceback.FrameSummary]:
    return [frame for frame in traceback.extract_tb(error.__traceback__) if not _is_machinery(frame.filename)]


def _is_machinery(file: str) -> bool:
    # Installed packages, which may hold the model, can lie inside the standard library's folder.
    is_standard = file.startswith(sysconfig.get_path("stdlib")) and "site-packages" not in file
    return is_standard or file.startswith("<") or any(map(Path(file).is_relative_to, MACHINERY))


def _library_of(file: str) -> str:
    """The outermost package around a file."""
    path = Path(file)
    while (path.parent / "__init__.py").is_file():
        path = path.parent
    return path.stem
