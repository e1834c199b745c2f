# freezecli convert --recipe custom-pass.yaml
model: model.pt
output: dist/model.pt2
inputs: ["image:batch=2,3,32,32"]

# This list replaces the default order, which `freezecli passes` shows. Nested lists are flattened.
passes:
  - [remove_dropout, remove_no_ops]
  - fold_constants: {max_growth: 65536}
  # Your own, as module:function. Modules beside the recipe are found first.
  - example_passes:relu_as_clamp
  - remove_dead_code

# Check the graph after each pass (or only at the `end`), and stop at a fault (or only `warn`).
checks: {when: each, on_failure: error}
