"""Take the paths of the machine that a model was saved on out of its settings."""

import re
from typing import Any

ABSOLUTE = re.compile(r"(/[\w.@+-][^/\n]*/|~\w*/|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\\w|file:/)")
HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")
# transformers sets these anew on each load.
ORIGIN_KEYS = ("_name_or_path", "name_or_path")
# Keys for the model's own words, which may look like anything: a label of AudioSet is /m/09x0r.
TEXT_KEY = re.compile(r"label|(^|_)tokens?($|_)|template|prompt|vocab$|stop_strings|prefix|pattern")
PATH_KEY = re.compile(r"(^|_)(file|dir|folder|path)s?$")


def without_local_paths(value: Any, key: str = "") -> Any:
    """A copy of JSON data. `key` is the one that the value has."""
    if TEXT_KEY.search(key) and not PATH_KEY.search(key):
        return value
    if isinstance(value, dict):
        cleaned = {name: without_local_paths(part, name) for name, part in value.items()}
        return {name: part for name, part in cleaned.items() if not _is_local_path(part, name)}
    if isinstance(value, list):
        parts = [without_local_paths(part, key) for part in value]
        return [part for part in parts if not _is_local_path(part, key)]
    if isinstance(value, str) and key.startswith("Auto") and ABSOLUTE.match(value):
        return value.rpartition("--")[2]  # an entry of `auto_map` is FOLDER--module.Class
    return value


def _is_local_path(value: Any, key: str) -> bool:
    if not isinstance(value, str) or not value:
        return False
    if key in ORIGIN_KEYS:
        return True
    if not PATH_KEY.search(key):
        return not TEXT_KEY.search(key) and bool(ABSOLUTE.match(value))
    if ABSOLUTE.match(value):
        return True
    names_a_repository = key.endswith("path") and HUB_NAME.fullmatch(value)
    return ("/" in value or "\\" in value) and not names_a_repository and not value.startswith("http")
