"""Messages between a job and a runtime's process: four bytes of length, a header in JSON, and the arrays' bytes."""

import json
from collections.abc import Mapping, Sequence
from typing import IO, Any

import numpy

from freezecli.runtimes.further import Array

LENGTH_BYTES = 4


def send(stream: IO[bytes], header: Mapping[str, object], arrays: Sequence[Array] = ()) -> None:
    layouts = [{"dtype": array.dtype.name, "shape": array.shape, "bytes": array.nbytes} for array in arrays]
    text = json.dumps({**header, "arrays": layouts}).encode()
    stream.write(len(text).to_bytes(LENGTH_BYTES, "little") + text)
    for array in arrays:
        stream.write(array.tobytes())
    stream.flush()


def receive(stream: IO[bytes]) -> tuple[dict[str, Any], list[Array]]:
    """Raises EOFError if the other side has ended."""
    length = int.from_bytes(_read(stream, LENGTH_BYTES), "little")
    header = json.loads(_read(stream, length))
    arrays = []
    for layout in header.pop("arrays"):
        data = bytearray(_read(stream, layout["bytes"]))
        arrays.append(numpy.frombuffer(data, layout["dtype"]).reshape(layout["shape"]))
    return header, arrays


def _read(stream: IO[bytes], count: int) -> bytes:
    data = stream.read(count)
    if len(data) < count:
        raise EOFError
    return data
