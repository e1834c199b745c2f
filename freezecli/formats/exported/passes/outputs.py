"""Leave a program only some of its results, and only what those need."""

from collections.abc import Sequence

from freezecli.base._torch import pytree
from freezecli.core.results import choose_results, only
from freezecli.formats.exported.files.structure import in_containers
from freezecli.formats.exported.graph.weights import remove_weight, weight_nodes
from freezecli.formats.exported.passes.removal import remove_dead_code
from freezecli.formats.exported.program import Program


def keep_outputs(program: Program, patterns: Sequence[str]) -> None:
    results = program.results
    names = program.output_names
    chosen = choose_results([name for name, result in zip(names, results, strict=True) if result is not None], patterns)
    positions = in_containers(program.out_spec, iter(range(len(results))))
    kept, program.out_spec = pytree.tree_flatten(only(positions, lambda position: names[position] in chosen))
    program.output_names = []
    kept_results = []
    for position in kept:
        # None holds the place of a result that is gone.
        program.output_names.append("" if position is None else names[position])
        kept_results.append(None if position is None else results[position])
    program.module.graph.output_node().args = (tuple(kept_results),)
    read = {node for node in weight_nodes(program.module) if node.users}
    remove_dead_code(program.module)
    for node in weight_nodes(program.module):
        if node in read and not node.users:  # it is live, as `convert` has all parameters
            program.module.graph.erase_node(node)
            remove_weight(program.module, str(node.target))
