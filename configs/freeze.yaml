# freezecli freeze --recipe freeze.yaml
# Paths are relative to this file, and flags override its keys.
model: model.pt
output: dist/model.frozen.pt

# What verification runs the model on. A named axis is also checked at a second size.
inputs: ["image:batch=2,3,32,32"]

# These stay editable, and nothing is folded into or out of them. Everything else becomes a constant.
preserve:
  - fc.weight
  - blocks.*.norm.running_mean

# true inlines calls through module interfaces; false refuses a model that has any.
freeze_interfaces: true

report: dist/freeze.json
