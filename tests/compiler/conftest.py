import pytest

import tilework as tw
from tilework.compiler import Compilation, Context
from tilework.ops import Precision, registry


@pytest.fixture
def plan():
    """Compiles a function short of machine code. A bare shape stands for an FP32 tensor."""

    def plan(function, *shapes, donate=(), constants=(), precision=Precision.ACCURACY):
        specs = [x if isinstance(x, tw.TensorSpec) else (x, tw.float32) for x in shapes]
        graph = tw.trace(function, *(tw.TensorSpec(*spec) for spec in specs), donate=donate)
        return Compilation(graph, frozenset(constants), Context(tw.runtime.get_device(), precision))

    return plan


@pytest.fixture
def operations(monkeypatch):
    """A process-wide registry that leaves with the test."""
    monkeypatch.setattr(registry, "_instance", None)
    monkeypatch.setattr(registry, "_fingerprint", registry.registry_fingerprint())
    return registry.OperationRegistry.instance()
