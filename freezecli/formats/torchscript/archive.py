"""What a TorchScript archive records that torch's loader does not hand over."""

import ast
import functools
import io
import pickle
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from freezecli.base.archives import Records

CLASS = re.compile(r"class (\w+)(?:\((\w+)\))?:")
FIELD = re.compile(r'  (?:__annotations__\["(?P<quoted>.*)"\] =|(?P<name>\w+) :) (?P<type>.*)')
NAME_LIST = re.compile(r"  __(parameters|buffers)__ = (.*)")
STORAGE_DTYPES = {
    **{"Float": torch.float32, "Double": torch.float64, "Half": torch.float16, "BFloat16": torch.bfloat16},
    **{"Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8, "Byte": torch.uint8},
    **{"Bool": torch.bool, "ComplexFloat": torch.complex64, "ComplexDouble": torch.complex128},
}


@dataclass
class Declaration:
    """The head of a class in the archive's code."""

    base: str | None
    fields: list[str] = field(default_factory=list)  # in the order of the class's slots
    kinds: dict[str, str] = field(default_factory=dict)  # "parameter" or "buffer"
    constants: dict[str, Any] = field(default_factory=dict)


class Archive:
    def __init__(self, path: Path) -> None:
        records = Records(path)
        code = records.read_all([name for name in records.entries if name.startswith("code/") and name.endswith(".py")])
        self.code = {name: data.decode(errors="replace").splitlines() for name, data in code.items()}
        self.has_mobile_bytecode = "bytecode.pkl" in records.entries
        self.extra_files = records.extra_files()
        self._traced_inputs = records.read("traced_inputs.pkl") if "traced_inputs.pkl" in records.entries else None

    @functools.cached_property
    def declarations(self) -> dict[str, Declaration]:
        """The head of each class in the code, by qualified name."""
        found: dict[str, Declaration] = {}
        for file, lines in self.code.items():
            package = file.removeprefix("code/").removesuffix(".py").replace("/", ".")
            current = None
            for line in lines:
                if match := CLASS.fullmatch(line):
                    current = found[f"{package}.{match[1]}"] = Declaration(match[2])
                elif line.lstrip().startswith("def "):
                    current = None
                elif current is not None:
                    _declare(current, line)
        return found

    def method_at(self, file: str, line: int) -> str | None:
        """The name of the method that a line of the code belongs to; None in a free function."""
        heads = (re.match(r"(  )?def (\w+)", text) for text in reversed(self.code.get(file, [])[:line]))
        head = next(filter(None, heads), None)
        return head[2] if head and head[1] else None

    def result_count(self, operator: str) -> int:
        """How many values the code takes from a call of an operator."""
        call = re.compile(rf"([\w, ]+) = ops\.{re.escape(operator.replace('::', '.'))}\(")
        matches = (call.match(line) for lines in self.code.values() for line in lines)
        return next((len(match[1].replace(",", " ").split()) for match in matches if match), 1)

    def traced_inputs(self, method: str) -> list[Any] | None:
        """The arguments that a method was traced with, with a tensor on the meta device for each tensor."""
        if self._traced_inputs is None:
            return None
        try:
            arguments: list[Any] | None = _ShapeReader(io.BytesIO(self._traced_inputs)).load().get(method)
        except Exception:  # a damaged pickle can raise anything, and the shapes can still be guessed
            return None
        return arguments


def _declare(declaration: Declaration, line: str) -> None:
    if names := NAME_LIST.fullmatch(line):
        declaration.kinds |= dict.fromkeys(ast.literal_eval(names[2]), names[1].removesuffix("s"))
    elif match := FIELD.fullmatch(line):
        name = match["name"] or match["quoted"]
        if not match["type"].startswith("Final["):
            declaration.fields.append(name)
            return
        text = match["type"].partition("] = ")[2]
        try:
            declaration.constants[name] = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            declaration.constants[name] = text


class _ShapeReader(pickle.Unpickler):
    """Reads shapes and dtypes, and can construct nothing else. torch's reader fails on nested inputs."""

    def find_class(self, module: str, name: str) -> Any:
        if name == "_rebuild_tensor_v2":
            return lambda dtype, _offset, shape, *_: torch.empty(shape, dtype=dtype, device="meta")
        if module == "torch.jit._pickle":
            return lambda value, *_: value
        return dict if name == "OrderedDict" else STORAGE_DTYPES[name.removesuffix("Storage")]

    def persistent_load(self, pid: Any) -> Any:
        return pid[1]
