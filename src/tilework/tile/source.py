"""From a kernel's Python source to verified tile IR."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from inspect import signature
from itertools import chain, count
from typing import Any

from tilework.dtypes import ElementType
from tilework.errors import TraceError
from tilework.ir import Shape
from tilework.tile import ir
from tilework.tile.layout import Packing
from tilework.tile.memory import memory_ref
from tilework.tile.refs import Ref
from tilework.tile.tracer import tracing
from tilework.tile.verifier import verify


@dataclass(frozen=True)
class Buffer:
    """Describes a tensor that a kernel is traced on."""

    shape: Shape
    dtype: ElementType
    writable: bool = False
    packing: Packing | None = None

    def ref(self, parameter: ir.Parameter) -> Ref:
        """The `Ref` through which a kernel reaches it as this parameter."""
        return memory_ref(parameter, self.shape, self.dtype, self.packing)


@dataclass(frozen=True)
class Source:
    """A function written in the tile language. Calling it inlines it into the current trace."""

    function: Callable[..., None]

    @property
    def name(self) -> str:
        """The function's name."""
        return self.function.__name__

    def __call__(self, *refs: Any, **attributes: Any) -> None:
        self.function(*refs, **attributes)

    def trace(self, *buffers: Buffer, **attributes: Any) -> ir.Kernel:
        """Trace it as a kernel of its own, with one `Ref` for each buffer."""
        declared = signature(self.function).parameters.values()
        named = (p.name for p in declared if p.kind is p.POSITIONAL_OR_KEYWORD)
        names = chain(named, (f"in{i}" for i in count()))
        parameters = [
            ir.Parameter(name, writable=buffer.writable)
            for name, buffer in zip(names, buffers, strict=False)
        ]

        def body() -> None:
            self(*map(Buffer.ref, buffers, parameters), **attributes)

        return trace(self.name, parameters, body)


def kernel(function: Callable[..., None]) -> Source:
    """Mark a function of `Ref`s, outputs first, as a kernel."""
    return Source(function)


def trace(name: str, parameters: Iterable[ir.Parameter], body: Callable[[], None]) -> ir.Kernel:
    """Record `body`. It may add to `parameters` as it runs."""
    with tracing() as recording:
        body()
    if len(recording.scopes) > 1:
        raise TraceError(f"The kernel {name} leaves a loop early. Guard its body with `tile.when`.")
    if recording.grid is None:
        raise TraceError(f"The kernel {name} has no grid. Put its work in a `tile.grid` loop.")
    traced = ir.Kernel(name, tuple(parameters), recording.prologue, recording.grid, recording.body)
    verify(traced)
    _drop_unused(traced.body, set())
    return traced


def _drop_unused(body: list[ir.Statement], used: set[ir.Value]) -> None:
    kept = []
    for statement in reversed(body):
        # An index stays, for it introduces its axis.
        if isinstance(statement, ir.Value) and not (
            statement in used or type(statement) is ir.Index
        ):
            continue
        if isinstance(statement, ir.Loop | ir.When):
            _drop_unused(statement.body, used)
        used.update(statement.operands)
        kept.append(statement)
    body[:] = reversed(kept)
