"""Lift TorchScript to an exported program.

The interpreter runs the TorchScript code on fake tensors. What constants decide is done on the spot; each tensor
operator, and each computation on a free size, is recorded as an FX node together with the module that ran it.
"""
