"""OpenCV's dnn module."""

from collections.abc import Mapping

from freezecli.runtimes.further import Array, FurtherRuntime, Loading, Run


class OpenCv(FurtherRuntime):
    package = "cv2"
    install = "pip install opencv-python-headless"

    def load(self, loading: Loading) -> Run:
        import cv2

        cv2.setNumThreads(loading.threads)
        net = cv2.dnn.readNetFromONNX(loading.path)

        def run(feeds: Mapping[str, Array]) -> list[Array]:
            for name, array in feeds.items():
                net.setInput(array, name)
            return list(net.forward(loading.outputs))

        return run
