"""Which modules --functions selects, and what their functions are called."""

import collections
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from freezecli.base.errors import UsageError
from freezecli.base.names import did_you_mean, is_within, listing, matching
from freezecli.formats.exported.graph.nodes import ModuleCall
from freezecli.recipe.values import FunctionRule

# For a file that records no classes.
FALLBACK_DOMAIN = "local"
IDLE_NAMES = ("Identity", "Sequential", "ModuleList", "ModuleDict")
IDLE_TORCH_CLASSES = {prefix + name for name in IDLE_NAMES for prefix in ("", "nn.", "torch.nn.")}


@dataclass(frozen=True)
class Family:
    """Modules whose calls may share a definition: those of one class that get one name."""

    name: str
    domain: str


class Selection:
    def __init__(self, rules: Sequence[FunctionRule], classes: Mapping[str, str], source: Path) -> None:
        """Match the rules. `classes` has each module's qualified class by path, or "" where the file does not say."""
        self.families: dict[str, Family] = {}
        self.rules: dict[str, list[FunctionRule]] = collections.defaultdict(list)
        self.unknown: list[str] = []
        classes = {path: cls for path, cls in classes.items() if path}
        for rule in rules:
            paths = _paths_for(rule.module, classes)
            if not paths:
                self._not_found(rule.module, classes, source)
            for path in paths:
                self.rules[path].append(rule)
        for path, own in self.rules.items():
            package, _, cls = classes[path].rpartition(".")
            name = next((rule.name for rule in own if rule.name), cls or _name_from(own[0].module))
            domain = next((rule.domain for rule in own if rule.domain), package or FALLBACK_DOMAIN)
            self.families[path] = Family(re.sub(r"\W", "_", name), domain)

    def within(self, scope: Sequence[ModuleCall]) -> tuple[ModuleCall, ...]:
        return tuple(call for call in scope if call.path in self.families)

    def _not_found(self, selector: str, classes: Mapping[str, str], source: Path) -> None:
        if not classes:
            raise UsageError(
                f"{source} has no module hierarchy, so '{selector}' selects nothing",
                "A frozen file has lost its modules. Export from the file as it was before freezing.",
            )
        # A module that ran no operator leaves its path in an exported program, but not its class.
        if selector in IDLE_TORCH_CLASSES and any(classes.values()) and "" in classes.values():
            self.unknown.append(selector)
            return
        counts = collections.Counter(cls.rpartition(".")[2] for cls in classes.values() if cls)
        if counts:
            known = f"Its classes: {listing([f'{name} ({count})' for name, count in counts.most_common()], 20)}."
        else:
            known = f"It records no classes; select by path: {listing(list(classes), 12)}."
        raise UsageError(
            f"no module of {source} matches '{selector}'", did_you_mean(selector, [*counts, *classes]) + known
        )


def _paths_for(selector: str, classes: Mapping[str, str]) -> list[str]:
    by_class = [path for path, cls in classes.items() if cls and matching(selector, _spellings(cls))]
    if by_class and not any(wildcard in selector for wildcard in "*?["):
        return by_class
    # `blocks.*` means the blocks, not every module inside them as well.
    outermost: list[str] = []
    for path in sorted(matching(selector, classes), key=lambda path: path.split(".")):
        if not (outermost and is_within(path, outermost[-1])):
            outermost.append(path)
    return outermost or by_class


def _spellings(cls: str) -> list[str]:
    parts = cls.split(".")
    public = [f"torch.nn.{parts[-1]}", f"nn.{parts[-1]}"] if cls.startswith("torch.nn.") else []
    return [".".join(parts[start:]) for start in range(len(parts))] + public


def _name_from(selector: str) -> str:
    """`Blocks` for `encoder.blocks.*`."""
    words = re.findall(r"[A-Za-z]\w*", selector)
    return "".join(part.capitalize() for part in words[-1].split("_")) if words else "Module"
