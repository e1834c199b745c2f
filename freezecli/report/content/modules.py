"""The model's modules as a tree, with what became of each."""

import collections
from dataclasses import dataclass, field

from freezecli.base.names import ancestors
from freezecli.report.data import ModuleRecord, Report


@dataclass
class Branch:
    module: ModuleRecord
    fates: str
    function: str
    children: list["Branch"] = field(default_factory=list)


def module_tree(job: Report) -> list[Branch]:
    fates: dict[str, set[str]] = collections.defaultdict(set)
    for attribute in job.attributes:
        for path in {"", *ancestors(attribute.name)}:
            fates[path].add(attribute.fate)
    functions = {path: function.name for function in job.functions for path in function.modules}
    branches = {}
    for module in job.modules:
        branches[module.path] = Branch(module, ", ".join(sorted(fates[module.path])), functions.get(module.path, ""))
    roots: list[Branch] = []
    for path, branch in branches.items():
        holders = [holder for holder in ["", *ancestors(path)] if holder in branches and holder != path]
        if holders:
            branches[holders[-1]].children.append(branch)
        else:
            roots.append(branch)
    return roots
