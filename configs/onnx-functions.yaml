# freezecli export-onnx --recipe onnx-functions.yaml
model: model.pt
output: dist/model.onnx
opset: 20

# The named axes stay free in the ONNX file, under these names.
inputs: ["image:batch=2,3,height=32,width=32"]

functions:
  # The long form names the function and guards it: the job fails if the blocks do not all share one definition.
  - module: Block
    name: ResidualBlock
    domain: com.example
    max_definitions: 1
  # Functions nest. `attributes` puts a module's own values on each call, for a consumer that brings its own kernel.
  - module: blocks.*.conv
    attributes: [kernel_size, out_channels]
  # The short form is what --functions takes.
  - Linear

report: [dist/onnx.json, dist/onnx.md]
