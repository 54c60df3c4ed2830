"""The clock of the CPU benchmarks."""

import time
from collections.abc import Callable


def best_seconds(run: Callable[[], object], budget: float = 0.03, least: int = 12) -> float:
    """The fastest of at least `least` calls, or of two if they are slow. Early ones may compile."""
    seconds: list[float] = []
    while len(seconds) < 2 or sum(sorted(seconds)[:-2]) < budget * (
        10 if len(seconds) < least else 1
    ):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return min(seconds)
