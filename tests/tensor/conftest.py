import pytest

from tilework.tensor.lazy import plans


@pytest.fixture
def graphs(monkeypatch):
    """Each graph that lazy execution hands to the compiler, starting from no plans."""
    seen, compile_program = [], plans.compile_program

    def spy(graph, device):
        seen.append(graph)
        return compile_program(graph, device)

    plans.forget()
    monkeypatch.setattr(plans, "compile_program", spy)
    return seen
