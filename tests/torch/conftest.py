import pytest
import torch

from tilework.torch import stage


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def programs(monkeypatch):
    """Every network that the back end compiles during the test."""
    compiled, compile_network = [], stage.Frozen.compile

    def record(*arguments, **options):
        compiled.append(compile_network(*arguments, **options))
        return compiled[-1]

    monkeypatch.setattr(stage.Frozen, "compile", record)
    return compiled
