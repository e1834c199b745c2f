"""tract. Free axes stay symbolic, so that one load serves every size."""

from collections.abc import Mapping

import numpy

from freezecli.runtimes.further import Array, FurtherRuntime, Loading, Run


class Tract(FurtherRuntime):
    package = "tract"
    install = "pip install tract"

    def version(self) -> str:
        import tract

        return str(tract.version())

    def load(self, loading: Loading) -> Run:
        import tract

        model = tract.onnx().load(loading.path).into_model().into_runnable()

        def as_array(result: tract.Tensor) -> Array:
            try:
                return numpy.asarray(result.to_numpy())
            except tract.TractError:  # int64 may come as tract's own type for sizes, which numpy lacks
                return numpy.asarray(result.convert_to(tract.DatumType.I64).to_numpy())

        def run(feeds: Mapping[str, Array]) -> list[Array]:
            return list(map(as_array, model.run([feeds[name] for name in loading.inputs])))

        return run
