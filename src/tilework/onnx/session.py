"""Loading a model, and running it as ONNX Runtime's `InferenceSession` does."""

import importlib.util
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from tilework.dtypes import Array
from tilework.errors import ArgumentError, MissingPackageError, ShapeError
from tilework.onnx.running import Entry, Runner
from tilework.onnx.signature import ModelMetadata, NodeArg, Signature
from tilework.onnx.source import Source
from tilework.onnx.stages import Finish, State, wrap
from tilework.ops.registry import registry_fingerprint
from tilework.runtime import DiskCache, get_device, source_fingerprint
from tilework.tensor.compiling.frozen import check_precision
from tilework.tensor.tensor import DeviceLike

if TYPE_CHECKING:
    from onnx import ModelProto

    from tilework.onnx.instructions import Model

# No input has been seen at load time, so every size that may vary is taken to be one of these.
_GUESSES = (64, 96)
_MOST_SHAPES = 1024


def load(
    model: "str | os.PathLike[str] | bytes | ModelProto",
    *,
    precision: str = "fp32",
    device: DeviceLike = None,
    threads: int | None = None,
) -> "Session":
    """Load an ONNX model. The first load compiles it; later ones map the result from disk.

    Args:
        model: A path, a `ModelProto`, or its bytes.
        precision: `fp32` computes in the model's own types; `bf16` and `int8` narrow its products.
        device: By default `TILEWORK_DEVICE`, or else the CPU.
        threads: By default, one for each physical core that the process may use.
    """
    is_count = isinstance(threads, int | np.integer) and not isinstance(threads, bool)
    if threads is not None and not (is_count and threads > 0):
        raise ArgumentError(f"threads is {threads!r}. Use a whole number from 1 up.")
    return Session(Source(model), check_precision(precision), device, threads and int(threads))


class Session:
    """Made by `load`. Several threads may run it at once."""

    def __init__(
        self, source: Source, precision: str, device: DeviceLike, threads: int | None
    ) -> None:
        self._device, self._parsed = get_device(device), _Parsed(source)
        cache = DiskCache.instance()
        key = DiskCache.key("ONNX", source_fingerprint(), source.identity)
        record = cache.get_or_build(key, self._parsed.signature)
        self._signature = signature = msgspec.msgpack.decode(record, type=Signature)
        data = [source.external(location).identity for location in signature.locations]
        key = DiskCache.key(key, data, registry_fingerprint(), self._device.identity, precision)
        self._runner = Runner(self._parsed.model, key, self._device, precision, threads)
        self._places = {x.name: place for place, x in enumerate(signature.outputs)}
        # By the names, types and shapes of inputs that have passed the checks.
        self._starts: dict[object, tuple[Entry, dict[str, int]]] = {}
        if all(x.sizes is not None for x in signature.inputs):
            self._prepare()

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that `run` must be given."""
        return list(self._signature.inputs)

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the order in which `run` gives them."""
        return list(self._signature.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default, and so may be left out."""
        return list(self._signature.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        """What the model says about itself."""
        return self._signature.metadata

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Array]:
        """The outputs with these names, or all of them, as arrays that are the caller's own.

        Setting `run_options.terminate` from another thread ends the run before its next Program.
        """
        places = self._find(output_names) if output_names else None
        if (start := self._starts.get(_outline(input_feed))) is None:
            input_feed = self._signature.check(input_feed)
            start = self._start({name: x.shape for name, x in input_feed.items()})
            if len(self._starts) >= _MOST_SHAPES:
                self._starts.clear()
            self._starts[_outline(input_feed)] = start
        entry, sizes = start
        tensors = {name: wrap(x, self._device) for name, x in input_feed.items()}
        try:
            outputs = self._runner.run(entry, tensors, dict(sizes), run_options)
        except ShapeError as error:
            shapes = {name: list(x.shape) for name, x in input_feed.items()}
            raise ShapeError(f"The model cannot take inputs of shapes {shapes}. {error}") from None
        return outputs if places is None else [outputs[place] for place in places]

    def _find(self, names: Sequence[str]) -> list[int]:
        try:
            if not isinstance(names, str | Mapping):
                return [self._places[name] for name in names]
        except (KeyError, TypeError):
            pass
        raise ArgumentError(
            f"Cannot give the outputs {names if not isinstance(names, Mapping) else [*names]!r}. "
            f"Pass a list of some of {[*self._places]}, or None for all, and then the inputs."
        )

    def _start(self, shapes: Mapping[str, tuple[int, ...]]) -> tuple[Entry, dict[str, int]]:
        types, sizes = self._signature.symbolize(shapes)
        return self._runner.entry(State((), 0, dict(types))), sizes

    def _prepare(self) -> None:
        def shapes(guess: int) -> dict[str, tuple[int, ...]]:
            sizes = partial(map, lambda size: size if isinstance(size, int) else guess)
            return {x.name: tuple(sizes(x.shape)) for x in self._signature.inputs}

        starts = [self._start(shapes(guess)) for guess in _GUESSES]
        entry = starts[0][0]
        self._runner.prepare(entry, [sizes for _, sizes in starts])
        if any(isinstance(variant.stage.request, Finish) for variant in entry.variants):
            self._parsed.forget()


class _Parsed:
    """The model, which holds a copy of its weights and is needed only to trace a stage."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._parsed: tuple[Model, Signature] | None = None

    def model(self) -> "Model":
        self._source.check_external()
        return self._parse()[0]

    def signature(self) -> bytes:
        return msgspec.msgpack.encode(self._parse()[1])

    def forget(self) -> None:
        self._parsed = None

    def _parse(self) -> "tuple[Model, Signature]":
        if self._parsed is None:
            require_onnx()
            from tilework.onnx.parsing import parse

            self._parsed = parse(self._source)
        return self._parsed


def require_onnx() -> None:
    if importlib.util.find_spec("onnx") is None:
        raise MissingPackageError(
            f"Reading an ONNX model takes the onnx package. {MissingPackageError.remedy('onnx')}"
        )


def _outline(feed: Any) -> object:
    """All that the checks of these inputs look at, or None unless they are plain arrays."""
    if type(feed) is not dict or any(type(x) is not np.ndarray for x in feed.values()):
        return None
    return tuple([(name, x.dtype, x.shape) for name, x in feed.items()])
