"""Our own forms of operators that onnxscript's library lacks or gets wrong, in one file for each family.

A form is a function of tensors that takes the operator's arguments, for torch to trace. It returns NotImplemented for
a call that the library gets right. Inside a form, the operator itself means the library's version of it.
"""
