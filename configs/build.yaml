# `freezecli build configs/build.yaml` writes each target that is not up to date.
model: model.pt
inputs: ["image:batch=2,3,32,32"]

# A target that breaks one of these is not written, and the build exits 1.
gates:
  max_size: 10MB
  forbid_operators: [Loop, nonzero]
  require_verification: true

# The extension picks the job. A target's keys override those above.
targets:
  - output: dist/model.frozen.pt
    preserve: [fc.weight]
  - output: dist/model.onnx
    functions: [Block]
  - output: dist/model.half.onnx
    dtype: float16
    data: samples.npz  # a lossy file is measured on real examples
