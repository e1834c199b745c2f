"""`--quantize`: find the layers, watch their inputs, choose a form for each, and write it into the graph.

onnxruntime's quantizer is not used: it forgets each node's module, applies one setting to all layers, and needs the
whole model in memory.
"""
