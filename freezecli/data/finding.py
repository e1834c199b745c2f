"""Find the examples under the paths of --data, and draw a seeded sample of them."""

import collections
import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from freezecli.base.errors import UsageError
from freezecli.core.examples import Example, Medium
from freezecli.data.texts import read_texts

SUFFIXES = {
    Medium.TEXT: (".txt", ".jsonl", ".ndjson", ".csv", ".tsv"),
    Medium.PICTURE: (
        ".jpg",
        ".jpeg",
        ".jfif",
        ".png",
        ".bmp",
        ".gif",
        ".webp",
        ".avif",
        ".tif",
        ".tiff",
        ".ppm",
        ".pgm",
    ),
    Medium.SOUND: (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff"),
    Medium.INPUT_FILE: (".npz", ".npy", ".pt", ".pth"),
}
# What archivers and Python leave in folders.
CLUTTER = ("__MACOSX", "__pycache__")


@dataclass(frozen=True)
class Drawn:
    # In a seeded order that has nothing to do with that of the files.
    examples: list[Example]
    # How many there were to draw from.
    found: int


def medium_of(path: Path) -> Medium | None:
    for medium, suffixes in SUFFIXES.items():
        if path.suffix.lower() in suffixes:
            return medium
    return None


def count_files(paths: Sequence[Path]) -> collections.Counter[Medium]:
    return collections.Counter(medium for medium, _, _ in _files(paths))


def are_input_files(counts: collections.Counter[Medium]) -> bool:
    """A few arrays among pictures or sounds are more likely their labels."""
    return counts[Medium.INPUT_FILE] > max(counts[Medium.PICTURE], counts[Medium.SOUND])


def named_media(paths: Sequence[Path]) -> dict[Path, Medium]:
    """Of the files that were named themselves, rather than found in a folder."""
    return {path: medium_of(path) or Medium.TEXT for path in paths if not path.is_dir()}


def draw(paths: Sequence[Path], medium: Medium, most: int) -> Drawn:
    """Those with the smallest hashes. A repeated text counts once, or it could both calibrate and judge."""
    kept: dict[bytes, Example] = {}
    found = 0
    for identity, example in _examples(paths, medium):
        key = hashlib.blake2b(identity.encode(errors="surrogatepass"), digest_size=16).digest()
        if key not in kept:
            found += 1
            kept[key] = example
        if len(kept) > 2 * most:
            kept = {key: kept[key] for key in sorted(kept)[:most]}
    return Drawn([kept[key] for key in sorted(kept)[:most]], found)


def _examples(paths: Sequence[Path], medium: Medium) -> Iterator[tuple[str, Example]]:
    """Each with a name that stays the same when the data is moved."""
    seen: set[str] = set()
    for own_medium, path, name in _files(paths):
        if own_medium is not medium:
            continue
        if medium is Medium.TEXT:
            yield from ((repr(text), text) for text in read_texts(path))
            continue
        real_path = os.path.realpath(path)
        if real_path not in seen:
            seen.add(real_path)
            yield name, path


def _files(paths: Sequence[Path]) -> Iterator[tuple[Medium, Path, str]]:
    for position, root in enumerate(paths):
        if not root.exists():
            raise UsageError(f"there is no file or folder {root}", "Check the path that was given for --data.")
        if not root.is_dir():
            yield medium_of(root) or Medium.TEXT, root, f"{position}/{root.name}"
            continue
        for path in _walk(root, ()):
            if medium := medium_of(path):
                yield medium, path, f"{position}/{path.relative_to(root).as_posix()}"


def _walk(folder: Path, above: Iterable[Path]) -> Iterator[Path]:
    """Without hidden files. Links are followed, but not in a circle."""
    real_folder = folder.resolve()
    if real_folder in above:
        return
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise UsageError(f"cannot list {folder}: {error.strerror}", "Make it readable, or move it away.") from error
    for path in paths:
        if path.name.startswith(".") or path.name in CLUTTER:
            continue
        if path.is_dir():
            yield from _walk(path, (*above, real_folder))
        else:
            yield path
