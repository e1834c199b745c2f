"""A written file, as the search for a fault needs it."""

from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common

from freezecli.core.results import Sample
from freezecli.formats.onnx import flat
from freezecli.formats.onnx.loading import load_model
from freezecli.jobs.porting.trials import Feeds, Trials
from freezecli.runtimes.child.runner import ChildRunner


def flat_copy(model: ir.Model) -> ir.Model:
    """Without functions, with a name and a type for each value, and free to be edited."""
    copy = model.clone()
    if copy.functions:
        common.InlinePass()(copy)
    for node in copy.graph.all_nodes():
        node.meta.pop("calls", None)
    flat.infer_shapes(copy)
    return copy


def graph_in(path: Path) -> ir.Model:
    """For a file without a draft. Its nodes' modules are known only if its exporter noted them."""
    model, _ = load_model(path)
    for node, scope in flat.scopes_in(model):
        node.meta["scope"] = scope
    return flat_copy(model)


def feeds_for(trials: Trials, path: Path, renames: Mapping[str, str], sample: Sample) -> Feeds:
    """With the state that the file starts in."""
    return ChildRunner(trials.child, path, renames).arrays(sample)
