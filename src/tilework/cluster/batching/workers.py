"""Answering lines on Ray actors. Ray restarts one that dies, and others take over its lines."""

import threading
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError

from tilework import llm
from tilework.cluster.batching.lines import CONCURRENT_LINES, Answer, Answerer
from tilework.cluster.placement import Share, own_errors
from tilework.errors import ClusterError
from tilework.llm.options import GenerationArguments

# So that a line which kills every worker that tries it ends the run.
_MOST_RESTARTS = 5
# How long the first worker waits for the others, so that a short file is shared out too.
_GATHERING_SECONDS = 10
_PATIENCE_SECONDS = 30


class BatchWorker:
    def __init__(self, share: Share, loading: dict[str, Any], options: GenerationArguments) -> None:
        self._loading: dict[str, Any] = loading | {"threads": share.threads_here()}
        self._options = options
        self._lock = threading.Lock()
        self._answerer: Answerer | None = None

    def load(self) -> None:
        """Not in `__init__`, whose errors Ray would report as the actor's death."""
        self._loaded()

    def answer(self, number: int, line: str) -> Answer:
        return self._loaded().answer(number, line)

    def _loaded(self) -> Answerer:
        with self._lock:
            if self._answerer is None:
                self._answerer = Answerer(llm.load(**self._loading), self._options)
            return self._answerer


@dataclass
class _Worker:
    actor: Any
    is_ready: bool = False
    # Why it will never be ready again.
    failure: Exception | None = None
    # What it is working on.
    lines: int = 0
    characters: int = 0


class Workers:
    """As `Answerer`, for `CONCURRENT_LINES` threads for each worker."""

    def __init__(
        self, count: int, share: Share, loading: dict[str, Any], options: GenerationArguments
    ) -> None:
        actors: Any = ray.remote(BatchWorker).options(
            max_restarts=_MOST_RESTARTS, max_concurrency=CONCURRENT_LINES, **share.actor_options()
        )
        self._workers = [_Worker(actors.remote(share, loading, options)) for _ in range(count)]
        self._change, self._is_closed = threading.Condition(), False
        self._waiters: list[threading.Thread] = []
        for worker in self._workers:
            self._await_in_background(worker)

    def gather(self) -> None:
        """Wait until a worker has loaded the model, and briefly for the rest."""
        with self._change:
            self._change.wait_for(self._least_busy)
            self._change.wait_for(
                lambda: all(x.is_ready or x.failure for x in self._workers), _GATHERING_SECONDS
            )

    def answer(self, number: int, line: str) -> Answer:
        while True:
            with self._change:
                worker = self._change.wait_for(self._least_busy)
                assert worker is not None
                worker.lines += 1
                worker.characters += len(line)
            try:
                with own_errors():
                    answer: Answer = ray.get(worker.actor.answer.remote(number, line))
                    return answer
            except (RayActorError, ray.exceptions.OutOfMemoryError):
                with self._change:
                    if worker.is_ready and not self._is_closed:
                        self._await_in_background(worker)
            except RayError as error:
                raise ClusterError(
                    f"The cluster failed at line {number:,}. The same command resumes. "
                    f"Ray says: {error}"
                ) from error
            finally:
                with self._change:
                    worker.lines -= 1
                    worker.characters -= len(line)
                    self._change.notify()

    def close(self) -> None:
        with self._change:
            self._is_closed = True
            self._change.notify_all()
        for worker in self._workers:
            ray.kill(worker.actor)
        # Ray ends the process with an error if a thread is still calling it at exit.
        for waiter in self._waiters:
            waiter.join(_PATIENCE_SECONDS)

    def _least_busy(self) -> _Worker | None:
        if self._is_closed:
            raise ClusterError("The workers have been stopped.")
        if all(x.failure for x in self._workers):
            raise self._workers[0].failure or AssertionError
        free = (x for x in self._workers if x.is_ready and x.lines < CONCURRENT_LINES)
        return min(free, key=lambda x: x.characters, default=None)

    def _await_in_background(self, worker: _Worker) -> None:
        worker.is_ready = False
        self._waiters.append(threading.Thread(target=self._await, args=[worker], daemon=True))
        self._waiters[-1].start()

    def _await(self, worker: _Worker) -> None:
        try:
            with own_errors():
                ray.get(worker.actor.load.options(max_task_retries=-1).remote())
        except RayError as error:
            worker.failure = ClusterError(
                "Every worker has died for good, perhaps for want of memory. The same command "
                f"resumes; try fewer workers or a shorter context. Ray says: {error}"
            )
        except Exception as error:
            worker.failure = error
        with self._change:
            worker.is_ready = worker.failure is None
            self._change.notify_all()
