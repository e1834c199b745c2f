"""A runtime with faults that a test chooses. It is onnxruntime, in a real child process, on a damaged graph."""

import json
import os
import sys

from freezecli.runtimes.child import serving
from freezecli.runtimes.further import FurtherRuntime


class Picky(FurtherRuntime):
    """It `lacks` some operators, `aborts` on some, and `confuses` some with others.

    A graph that ends in one that it `rounds` is off by the last bit.
    """

    package = "onnxruntime"

    def __init__(self, lacks=(), aborts=(), confuses=None, rounds=()):
        self.faults = {"lacks": lacks, "aborts": aborts, "confuses": confuses or {}, "rounds": rounds}

    def command(self, name):
        return [sys.executable, "-m", __name__, json.dumps(self.faults)]

    def load(self, loading):
        import onnx
        import onnxruntime

        assert "torch" not in sys.modules
        print("noise on standard output")
        model = onnx.load(loading.path)
        for node in model.graph.node:
            if node.op_type in self.faults["lacks"]:
                raise NotImplementedError(f"there is no kernel for {node.op_type}")
            if node.op_type in self.faults["aborts"]:
                os.abort()
            node.op_type = self.faults["confuses"].get(node.op_type, node.op_type)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        if not any(node.op_type in self.faults["rounds"] for node in model.graph.node[-2:]):
            return lambda feeds: session.run(None, feeds)
        return lambda feeds: [result * (1 + 2**-23) for result in session.run(None, feeds)]


if __name__ == "__main__":
    serving.serve(Picky(**json.loads(sys.argv[1])))
