"""Print a model's facts. Layers that repeat are shown once."""

import collections
import itertools
import re
from collections.abc import Hashable, Iterator, Sequence

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from freezecli.base.names import ancestors, counted
from freezecli.commands.inspect.facts import Attribute, Facts
from freezecli.report.terminal import print_trimmed


def print_facts(facts: Facts, console: Console) -> None:
    counts = f"{facts.summary.parameters:,} parameters, {counted(facts.summary.nodes, 'node')}"
    headline = f"{facts.path}: {facts.format}, {decimal(facts.bytes)}, {counts}"
    console.print(Text(headline, style="bold"), soft_wrap=True)
    print_table(console, ["method", "input", "type"], list(_method_rows(facts)))
    console.print()
    print_trimmed(_ModuleTree(facts).tree() if any(facts.modules) else Text("no module hierarchy"), console)
    classes = [
        (each.name, str(each.count), f"--functions {each.name}" if each.worth_selecting else "")
        for each in facts.classes()
    ]
    print_table(console, ["class", "count", "worth selecting"], classes)
    print_table(console, ["function", "domain"], facts.functions)
    print_table(console, ["attribute", "kind", "type or value", "size"], _attribute_rows(facts.attributes))


def _method_rows(facts: Facts) -> Iterator[tuple[str, str, str]]:
    for method, inputs in facts.methods.items():
        label = f"{method}({', '.join(each.name for each in inputs)})"
        if not inputs:
            yield label, "", ""
        for each in inputs:
            yield label, each.name, each.type if each.required else f"{each.type}, optional"
            label = ""


def print_table(console: Console, header: Sequence[str], rows: Sequence[tuple[str, ...]]) -> None:
    if rows:
        table = Table(box=None, pad_edge=False, header_style="dim")
        for title in header:
            table.add_column(title, overflow="fold")
        for row in rows:
            table.add_row(*map(Text, row))
        console.print()
        print_trimmed(table, console)


def _attribute_rows(attributes: list[Attribute]) -> list[tuple[str, ...]]:
    """One row for each attribute. Those that differ only in an index share one, under a glob that --preserve takes."""
    by_pattern = collections.defaultdict(list)
    for each in attributes:
        by_pattern[_pattern(each)].append(each)
    rows: dict[str, tuple[str, ...]] = {}
    for each in attributes:
        group = by_pattern[_pattern(each)]
        name, size = each.name, each.bytes
        if len(group) > 2 and len({(other.kind, other.type) for other in group}) == 1:
            name, size = f"{_pattern(each)} ({len(group)})", each.bytes * len(group)
        rows[name] = (name, each.kind, each.type, decimal(size) if size else "")
    return list(rows.values())


def _pattern(attribute: Attribute) -> str:
    return re.sub(r"(?<![^.])\d+(?=\.)", "*", attribute.name)


class _ModuleTree:
    def __init__(self, facts: Facts) -> None:
        self._modules = facts.modules
        self._parameters = facts.parameters_by_module()
        self._children: dict[str, list[str]] = collections.defaultdict(list)
        for path in filter(None, self._modules):
            parent = max((each for each in ancestors(path) if each in self._modules), key=len, default="")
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
            if parameters := self._parameters[paths[0]]:
                unit = "parameters each" if len(paths) > 1 else "parameters"
                label.append(f"  {parameters:,} {unit}", style="dim")
            self._add_children(tree.add(label), paths[0])

    def _class_of(self, path: str) -> str:
        return self._modules.get(path, "").rpartition(".")[2]

    def _form(self, path: str) -> Hashable:
        """Equal for numbered modules that look the same all the way down."""
        name = re.sub(r"\d+$", "", path.rpartition(".")[2]) or "#"
        return name, self._class_of(path), self._parameters[path], tuple(map(self._form, self._children[path]))
