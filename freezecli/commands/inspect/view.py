"""Print a model's facts. Layers that repeat are shown once."""

import collections
import itertools
import re
from collections.abc import Hashable, Sequence

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from freezecli.base.names import counted
from freezecli.commands.inspect.facts import Facts
from freezecli.report.terminal import print_trimmed


def print_facts(facts: Facts, console: Console) -> None:
    sizes = f"{decimal(facts['bytes'])}, {facts['parameters']:,} parameters, {counted(facts['nodes'], 'node')}"
    console.print(Text(f"{facts['path']}: {facts['format']}, {sizes}", style="bold"), soft_wrap=True)
    methods = [
        (f"{method}({', '.join(each['name'] for each in inputs)})" if index == 0 else "", *_input(argument))
        for method, inputs in facts["methods"].items()
        for index, argument in enumerate(inputs or [None])
    ]
    classes = [
        (each["name"], str(each["count"]), f"--functions {each['name']}" if each["worth_selecting"] else "")
        for each in facts["classes"]
    ]
    functions = [(each["name"], each["domain"]) for each in facts["functions"]]
    print_table(console, ["method", "input", "type"], methods)
    console.print()
    has_modules = any(module["path"] for module in facts["modules"])
    print_trimmed(_ModuleTree(facts["modules"]).tree() if has_modules else Text("no module hierarchy"), console)
    print_table(console, ["class", "count", "worth selecting"], classes)
    print_table(console, ["function", "domain"], functions)
    print_table(console, ["attribute", "kind", "type or value", "size"], _attribute_rows(facts["attributes"]))


def _input(argument: Facts | None) -> tuple[str, str]:
    return (
        (argument["name"], argument["type"] + ("" if argument["required"] else ", optional")) if argument else ("", "")
    )


def print_table(console: Console, header: Sequence[str], rows: Sequence[tuple[str, ...]]) -> None:
    if rows:
        table = Table(box=None, pad_edge=False, header_style="dim")
        for title in header:
            table.add_column(title, overflow="fold")
        for row in rows:
            table.add_row(*map(Text, row))
        console.print()
        print_trimmed(table, console)


def _attribute_rows(attributes: list[Facts]) -> list[tuple[str, ...]]:
    """Attributes that differ only in an index share a row, under a glob that --preserve takes."""
    by_pattern = collections.defaultdict(list)
    for each in attributes:
        by_pattern[_pattern(each)].append(each)
    rows: dict[str, tuple[str, ...]] = {}
    for each in attributes:
        group = by_pattern[_pattern(each)]
        is_uniform = len(group) > 2 and len({(other["kind"], other["type"]) for other in group}) == 1
        name, count = (f"{_pattern(each)} ({len(group)})", len(group)) if is_uniform else (each["name"], 1)
        rows[name] = (name, each["kind"], each["type"], decimal(each["bytes"] * count) if each["bytes"] else "")
    return list(rows.values())


def _pattern(attribute: Facts) -> str:
    return re.sub(r"(?<![^.])\d+(?=\.)", "*", attribute["name"])


class _ModuleTree:
    def __init__(self, modules: list[Facts]) -> None:
        self._modules = {module["path"]: module for module in modules}
        self._children: dict[str, list[str]] = collections.defaultdict(list)
        for path in filter(None, self._modules):
            parent = path.rpartition(".")[0]
            while parent and parent not in self._modules:
                parent = parent.rpartition(".")[0]
            self._children[parent].append(path)

    def tree(self) -> Tree:
        root = Tree(Text(self._class_of("") or "model"))
        self._add_children(root, "")
        return root

    def _add_children(self, tree: Tree, parent: str) -> None:
        for _, alike in itertools.groupby(self._children[parent], key=self._form):
            paths = list(alike)
            names = [path.removeprefix(parent).lstrip(".") for path in paths]
            label = Text(names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}")
            if cls := self._class_of(paths[0]):
                label.append(f"  {cls}", style="cyan")
            if parameters := self._modules[paths[0]]["parameters"]:
                label.append(f"  {parameters:,} parameters{' each' * (len(paths) > 1)}", style="dim")
            self._add_children(tree.add(label), paths[0])

    def _class_of(self, path: str) -> str:
        return str(self._modules.get(path, {}).get("class", "")).rpartition(".")[2]

    def _form(self, path: str) -> Hashable:
        """Equal for numbered modules that look the same all the way down."""
        name = re.sub(r"\d+$", "", path.rpartition(".")[2]) or "#"
        return (
            name,
            self._class_of(path),
            self._modules[path]["parameters"],
            tuple(map(self._form, self._children[path])),
        )
