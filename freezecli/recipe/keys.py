"""The table of settings. One row makes a recipe's key, an argument of the API, a flag, and its help.

The types are only evaluated by `schema.py`, so that --help can read the table without loading pydantic. A type that
checks or converts its value is defined in `values.py`. The rows are in the order in which --help lists them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from freezecli.recipe.runtime_table import RUNTIME_NAMES
from freezecli.recipe.setting import Setting, setting

if TYPE_CHECKING:
    from freezecli.recipe import values

ONNX = ("export-onnx",)
FREEZING = ("freeze", "export-onnx")
JOBS = ("freeze", "export-onnx", "convert")
OPENING_A_SOURCE = (*JOBS, "init", "inspect")


class Keys:
    model: values.File | None = setting(None, "A saved model, net.py:Net, or hf:OWNER/NAME.", is_path=True)
    method: values.Text | None = setting(
        None, "The TorchScript method to write.", (*ONNX, "convert"), metavar="NAME", shown_default="forward"
    )
    keep_outputs: values.Several[str] = setting(
        [],
        "Write only this result, and what it needs. Globs allowed.",
        JOBS,
        flags=("--keep-output",),
        metavar="NAME",
        is_models_own=True,
    )
    parts: values.Several[values.Text] = setting(
        [],
        "Write this submodule in place of the whole, on the arguments that it gets while the whole runs.",
        JOBS,
        flags=("--part",),
        metavar="MODULE",
        is_models_own=True,
    )

    # ONNX
    functions: values.Several[values.FunctionRule] = setting(
        [], "Keep these modules as functions: a class or a path glob.", ONNX, metavar="SELECTOR"
    )
    rename: values.Renames = setting({}, "Give an input or an output another name.", ONNX, metavar="OLD=NEW")
    opset: values.Count = setting(20, "ONNX opset.", ONNX, flag_type=int, shown_default="20")
    runtime: values.Runtimes = setting(
        [],
        f"Where the file has to run: {', '.join(RUNTIME_NAMES)}. onnxruntime alone allows its own operators.",
        (*ONNX, "diff"),
        metavar="NAME",
        choices=RUNTIME_NAMES,
    )
    quantize: values.Quantize = setting(
        None,
        "Store weights as integers. Layers that would break the accuracy gate stay wider. "
        "For some of a model's files: PART=MODE,PART=MODE.",
        ONNX,
        choices=("int8", "int8-static", "int4"),
    )

    # Freezing
    preserve: values.Several[str] = setting(
        [], "Keep this attribute, submodule or method live. Globs allowed.", FREEZING, metavar="NAME"
    )
    preserve_parameters: bool = setting(False, "Keep every parameter and buffer.", FREEZING)
    freeze_interfaces: bool = setting(True, "Inline calls through module interfaces, or refuse them.", FREEZING)
    dtype: values.Precision = setting(
        None,
        "Compute convolutions and matrix products in this precision. Inputs and outputs keep their dtypes.",
        FREEZING,
        choices=("float32", "float16", "bfloat16"),
    )
    keep_float32: values.Several[str] = setting(
        [], "Leave this module out of --dtype and --quantize. Globs allowed.", FREEZING, metavar="MODULE"
    )
    tune: bool = setting(False, "Time candidate rewrites; keep those that win and verify.", FREEZING)
    output: values.File | None = setting(
        None,
        "Where to write. By default, beside the model. In a recipe's target, its extension picks the job.",
        JOBS,
        flags=("-o", "--output"),
        is_path=True,
        is_models_own=True,
    )

    # The source
    args: values.Arguments = setting(
        {},
        "For net.py:Net: call it with this.",
        OPENING_A_SOURCE,
        flags=("--arg",),
        metavar="NAME=VALUE",
        is_models_own=True,
    )
    weights: values.Weights | None = setting(
        None,
        "For net.py:Net: safetensors, a state_dict or a checkpoint. `random` allows untrained weights.",
        OPENING_A_SOURCE,
        metavar="FILE|random",
        flag_type=str,  # so that ./random stays the name of a file
        is_path=True,
        is_models_own=True,
    )
    weights_key: values.TextOrNumber | None = setting(
        None,
        "Which set of weights in the checkpoint, as in ema.module.",
        OPENING_A_SOURCE,
        metavar="KEY",
        is_models_own=True,
    )
    task: str | None = setting(
        None,
        "For hf:OWNER/NAME: the head, as in text-classification.",
        OPENING_A_SOURCE,
        metavar="TASK",
        is_models_own=True,
    )

    # Verification
    inputs: values.Several[values.InputSpec] = setting(
        [],
        "As in ids:batch=2,9:int64 or sr=16000. Named axes stay free.",
        (*OPENING_A_SOURCE, "diff"),
        flags=("--input",),
        metavar="SPEC",
    )
    input_files: values.Several[values.File] = setting(
        [],
        "Real inputs, by name or position: .npz, .npy, or saved by torch.",
        (*OPENING_A_SOURCE, "diff"),
        flags=("--input-file",),
        is_path=True,
    )
    data: values.Several[values.Place] = setting(
        [],
        "Real examples: a .txt, .jsonl or .csv file, or a folder of pictures, sounds or input files.",
        JOBS,
        metavar="PATH",
        is_path=True,
    )
    max_examples: values.Count = setting(
        256, "Of more examples in --data, use a seeded sample.", JOBS, flag_type=int, shown_default="256"
    )
    preprocess: values.Several[values.PreprocessSpec] = setting(
        [],
        "The file takes this picture raw, as in image:uint8,nhwc,mean=0.5/0.4/0.3,std=0.2/0.25/0.3.",
        JOBS,
        metavar="SPEC",
    )
    metric: values.FunctionName | None = setting(None, "Your own score of a model, as package.module:function.")
    device: values.Device = setting(
        "cpu",
        "Where to work, and where the output's tensors live.",
        (*JOBS, "build", "diff"),
        metavar="cpu|cuda[:N]",
        choices=("cpu", "cuda"),
        shown_default="cpu",
    )
    verify: bool = setting(True, "Compare the output with the source before publishing it.", (*JOBS, "build"))
    rtol: values.Tolerance | None = setting(
        None, "Relative tolerance.", (*JOBS, "diff"), flag_type=float, shown_default="1e-4, more with --dtype"
    )
    atol: values.Tolerance | None = setting(
        None,
        "Tolerance as a share of the output's typical size.",
        (*JOBS, "diff"),
        flag_type=float,
        shown_default="as --rtol",
    )
    no_checks: bool = setting(False, "List the file's conditions, but leave their checks out of it.", JOBS)

    # The report
    baseline: values.File | None = setting(
        None, "Compare the output with this earlier artifact, in the report.", JOBS, is_path=True, is_models_own=True
    )
    bench: bool = setting(False, "Time the source and the output, in the report.", JOBS)
    report: values.Several[values.File] = setting(
        [],
        "Also write the report to a .json, .md or .html file.",
        (*JOBS, "build", "diff"),
        is_path=True,
        is_models_own=True,
    )

    # Code that may run
    trust: bool = setting(
        False,
        "Allow a file that needs unpickling or evaluating, and a hub model's own code.",
        (*OPENING_A_SOURCE, "build", "diff"),
        is_models_own=True,
    )
    imports: values.Several[str] = setting(
        [],
        "A module, .py file or shared library that registers the model's operators.",
        (*OPENING_A_SOURCE, "build", "diff"),
        flags=("--import",),
        metavar="MODULE",
    )


SETTINGS = {name: row for name, row in vars(Keys).items() if isinstance(row, Setting)}
PATH_KEYS = tuple(name for name, row in SETTINGS.items() if row.is_path)
MODELS_OWN_KEYS = tuple(name for name, row in SETTINGS.items() if row.is_models_own)
