"""OpenVINO, on the CPU."""

import sys
from collections.abc import Mapping
from types import ModuleType

from freezecli.runtimes.further import Array, FurtherRuntime, Loading, Run


def _import_without_telemetry() -> ModuleType:
    """Importing it sends an event through its converter, which is not needed, and the telemetry package."""
    for name in ("openvino_telemetry", "openvino.tools.ovc"):
        sys.modules[name] = None  # type: ignore[assignment]
    import openvino

    module: ModuleType = openvino
    return module


class OpenVino(FurtherRuntime):
    package = "openvino"
    install = "pip install openvino"

    def version(self) -> str:
        self._core = _import_without_telemetry().Core()
        return super().version().partition("-")[0]

    def load(self, loading: Loading) -> Run:
        # By default it computes in bfloat16 on a CPU that has it.
        settings: dict[str, object] = {"INFERENCE_PRECISION_HINT": "f32"}
        # On a single thread it swallows the errors of a call, and returns whatever its buffers hold.
        settings["INFERENCE_NUM_THREADS"] = max(loading.threads, 2)
        model = self._core.compile_model(loading.path, "CPU", settings)
        # It drops an input that nothing reads.
        known = {name for port in model.inputs for name in port.get_names()}

        def run(feeds: Mapping[str, Array]) -> list[Array]:
            own = {name: array for name, array in feeds.items() if name in known}
            return list(model.create_infer_request().infer(own, share_inputs=True).to_tuple())

        return run
