"""Keep the values of the user's input files out of the example inputs that a written .pt2 holds."""

import torch

from freezecli.base._torch import pytree
from freezecli.base.names import listing
from freezecli.core.model import Sample
from freezecli.core.steps import Context
from freezecli.formats.exported.program import Program
from freezecli.formats.exported.running import ProgramRunner
from freezecli.verify.inputs.stand_ins import stand_in_for


def make_up_example(program: Program, context: Context) -> Sample:
    """A sample to take the place of the program's example."""
    real = dict(zip(program.input_names, program.in_spec.flatten_up_to(program.example_inputs), strict=True))
    runner = ProgramRunner(program, context.source.device)
    stand_in = stand_in_for(real, free_numbers(program), runner)
    if stand_in.rejected:
        context.report.warn(
            f"the file's example inputs are made up, and the model rejects that of {listing(stand_in.rejected)}; "
            "give later jobs on the file an --input-file"
        )
    return stand_in.sample


def set_example(program: Program, sample: Sample) -> None:
    program.example_inputs = pytree.tree_unflatten([sample[name] for name in program.input_names], program.in_spec)


def free_numbers(program: Program) -> list[str]:
    """The integer inputs that may take other values than the example's."""
    inputs = zip(program.input_names, program.placeholders, strict=True)
    return [name for name, node in inputs if isinstance(node.meta["val"], torch.SymInt)]
