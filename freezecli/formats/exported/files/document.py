"""The JSON in a .pt2 archive, which describes the whole program. Reading it needs no torch."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from freezecli.base.archives import FETCH_AGAIN, Records
from freezecli.base.errors import UnsupportedError, UsageError, cause_of

Json = dict[str, Any]
# torch joins a node's module stack with commas and semicolons, and cannot split it again if a module's name holds one.
STACK_ENTRY = re.compile(r"(?P<key>.*?),(?P<path>.*?),(?P<cls>[\w.<>]+)(?:;|$)")
LOOKALIKES = str.maketrans(",;", "\uff0c\uff1b")
# torch's stand-in for the module of a node that it added itself.
NO_MODULE = "_empty_nn_module_stack_from_metadata_hook"


class Document:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.records = Records(path)
        names = [name[7:-5] for name in self.records.entries if name.startswith("models/") and name.endswith(".json")]
        if len(names) > 1:
            raise UnsupportedError(f"{path} holds several programs: {', '.join(names)}", "Save each to its own file.")
        [self.name] = names

    def read_program(self) -> Json:
        return self._json(f"models/{self.name}.json")

    def payload(self, folder: str) -> dict[str, Json] | None:
        """Where each of the "weights" or "constants" is stored. None in the layout of torch 2.8, which pickles them."""
        if f"data/{folder}/{self.name}.pt" in self.records.entries:
            return None
        with self.understood():
            return dict(self._json(f"data/{folder}/{self.name}_{folder}_config.json")["config"])

    @contextlib.contextmanager
    def understood(self) -> Iterator[None]:
        """Around code that takes the JSON to have the structure that torch writes."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, SyntaxError, RecursionError) as error:
            cause = f"{type(error).__name__}: {cause_of(error)}"
            raise UsageError(f"{self.path} is damaged: its program is malformed ({cause})", FETCH_AGAIN) from error

    def _json(self, record: str) -> Json:
        with self.understood():
            return dict(json.loads(self.records.read(record)))


def graphs_in(graph: Json) -> Iterator[Json]:
    """A graph, and the bodies of its branches and loops."""
    yield graph
    for node in graph["nodes"]:
        for argument in node["inputs"]:
            if body := argument["arg"].get("as_graph"):
                yield from graphs_in(body["graph"])


def objects_in(value: Any) -> Iterator[Json]:
    pending = [value]
    while pending:
        value = pending.pop()
        if type(value) is dict:
            yield value
            pending.extend(value.values())
        elif type(value) is list:
            pending.extend(value)


def signatures_in(program: Json) -> list[Json]:
    return [entry["signature"] for entry in program["graph_module"]["module_call_graph"] if entry.get("signature")]


def containers_in(signature: Json) -> Iterator[Json]:
    """Each tuple, dictionary, class instance and leaf among a module's arguments and results."""
    pending = [json.loads(signature[side])[1] for side in ("in_spec", "out_spec")]
    while pending:
        yield (container := pending.pop())
        pending.extend(container["children_spec"])


@functools.lru_cache(maxsize=1024)
def module_stack(text: str) -> dict[str, tuple[str, str]]:
    """Each module call's path and class, by its key, outermost first. Callers must not change the result."""
    entries = text.split(";")
    if any(entry.count(",") != 2 for entry in entries):
        entries = [match[0].removesuffix(";") for match in STACK_ENTRY.finditer(text)]
    stack = {}
    for entry in entries:
        *words, cls = entry.split(",")
        # The key repeats the path, and so holds as many commas.
        key, path = ",".join(words[: len(words) // 2]), ",".join(words[len(words) // 2 :])
        stack[key.translate(LOOKALIKES)] = path.translate(LOOKALIKES), cls
    return stack
