"""What each of several equal workers asks Ray for, and how its errors come back."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from tilework import settings
from tilework.cluster.connection import connect
from tilework.errors import ClusterError, TileworkError
from tilework.runtime import DeviceId, DeviceType


class Share(NamedTuple):
    """One worker's part of the cluster."""

    cores: int
    gpus: int
    threads: int | None

    @classmethod
    def of(cls, workers: int, threads: int | None, device: str | None) -> "Share":
        """The cores are divided evenly. Workers that outnumber them share them."""
        connect()
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        return cls.among(nodes, workers, threads, device)

    @classmethod
    def among(
        cls,
        nodes: Sequence[Mapping[str, float]],
        workers: int,
        threads: int | None,
        device: str | None,
    ) -> "Share":
        """Ray waits for ever, without a word, for an actor that no one machine has room for."""
        is_on_cpu = device is None or DeviceId.parse(device).type == DeviceType.CPU
        gpus = 0 if is_on_cpu else int(sum(node.get("GPU", 0) for node in nodes))

        def places(cores: int) -> float:
            return sum(
                min(node.get("CPU", 0) // cores, node.get("GPU", 0) if gpus else workers)
                for node in nodes
            )

        most = int(max(node.get("CPU", 0) for node in nodes))
        cores = max((n for n in range(1, most + 1) if places(n) >= workers), default=0)
        if 0 < gpus < workers:
            raise ClusterError(f"The cluster has {gpus} GPUs for {workers} workers. Use fewer.")
        return cls(min(cores, threads or cores), min(gpus, 1), threads)

    def actor_options(self) -> dict[str, Any]:
        return {"num_cpus": self.cores, "num_gpus": self.gpus, "scheduling_strategy": "SPREAD"}

    def threads_here(self) -> int:
        """For the worker to ask: Ray counts logical cores, and only it knows its physical ones."""
        return self.threads or min(max(self.cores, 1), settings.threads())


@contextmanager
def own_errors() -> Iterator[None]:
    """Raise a worker's `TileworkError` as itself, without the traceback that Ray wraps it in."""
    from ray.exceptions import RayTaskError

    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, TileworkError):
            raise error.cause from None
        raise
