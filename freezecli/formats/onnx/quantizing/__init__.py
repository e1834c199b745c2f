"""`--quantize`: find the layers, watch their inputs, choose a form for each, and write it into the graph.

The operators are those that onnxruntime's quantizer writes. That quantizer itself is not used: it forgets each node's
module, and applies one setting to all layers.
"""
