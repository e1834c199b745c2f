"""Where a graph is to run, as far as that decides which nodes it gets. It is kept in the model's metadata."""

from dataclasses import dataclass

import onnx_ir as ir

TARGET = "target"


@dataclass(frozen=True)
class Target:
    # onnxruntime's CUDA provider, whose kernels are not those of the CPU.
    is_gpu: bool = False
    # It knows int8 only as the operand of DequantizeLinear, as TensorRT does.
    only_dequantizes: bool = False

    @property
    def is_signed(self) -> bool:
        """Whether activations are int8 with a zero point of 0. CPUs are fastest on uint8."""
        return self.is_gpu or self.only_dequantizes


def target_of(model: ir.Model) -> Target:
    target: Target = model.meta.get(TARGET, Target())
    return target
