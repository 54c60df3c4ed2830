"""`batch`: lines stream through the answerers, and their answers are written in the same order."""

import inspect
import itertools
import os
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from queue import SimpleQueue
from typing import Any, cast

import msgspec

from tilework import llm, settings
from tilework.cluster.batching.lines import CONCURRENT_LINES, Answer, Answerer
from tilework.cluster.batching.output import claimed
from tilework.cluster.placement import Share
from tilework.errors import ArgumentError
from tilework.formats.checkpoint import SMALL_FILES
from tilework.formats.hub import portable_name
from tilework.formats.json_lines import read_lines
from tilework.llm.loading import check_progress, open_model
from tilework.llm.modes import parse_weights
from tilework.llm.options import GenerationArguments, GenerationOptions, Progress, check_integer
from tilework.ops import DEFAULT_VARIANT
from tilework.runtime import DeviceId, DiskCache

# For each line that is being answered, how many may be held, waiting for an earlier one.
_LOOKAHEAD = 8
# The last stage that `progress` is told of.
ANSWERING = "Answering"

# Answers a line, given with its number. Many threads call it at once.
Answering = Callable[[int, str], Answer]


class Summary(msgspec.Struct):
    """Lines, so far."""

    # Those that an earlier run had written.
    resumed: int
    answered: int = 0
    errors: int = 0


def batch(
    name: str | os.PathLike[str],
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    workers: int | None = None,
    progress: Progress | None = None,
    on_line: Callable[[Summary], object] = lambda summary: None,
    **arguments: Any,
) -> Summary:
    """Answer each JSON line of `source` with one of `target`. The same call resumes.

    Args:
        workers: How many Ray actors to use. By default it all runs in this process.
        on_line: Is given the summary so far, after each line is written.
        arguments: Those of `llm.load` and of `Model.generate`. `threads` is for each worker.
    """
    names = inspect.signature(llm.load).parameters
    loading = {key: x for key, x in arguments.items() if key in names and x is not None}
    options = cast(GenerationArguments, {k: x for k, x in arguments.items() if k not in names})
    GenerationOptions().updated(options)
    if options.get("logprobs") is not None:
        raise ArgumentError("A batch's lines have no log-probabilities. Leave logprobs out.")
    if options.get("cancel") is not None:
        raise ArgumentError("A batch takes no cancel. To stop it, raise an error from on_line.")
    for option, value in [("workers", workers), ("threads", loading.get("threads"))]:
        if value is not None:
            check_integer(option, value, 1)
    device = DeviceId.parse(str(loading.get("device") or settings.device() or "cpu"))
    loading |= {"name": name, "device": str(device)}
    progress = check_progress(progress)

    lines = _started(read_lines(Path(os.path.expanduser(source))))
    identity = _identity(loading, options)
    with claimed(Path(os.path.expanduser(target))) as output:
        summary = Summary(output.resume(identity, lines))
        if (first := next(lines, None)) is None:
            return summary
        if summary.resumed:
            progress(f"Resuming after {summary.resumed:,} lines", None)
        lines, width = itertools.chain([first], lines), CONCURRENT_LINES * (workers or 1)
        with (
            _answerer(workers, loading, options, progress) as answering,
            closing(_in_order(answering, lines, width)) as answers,
        ):
            progress(ANSWERING, None)
            for line, answer in answers:
                output.write(line, answer.line)
                summary.errors += answer.is_error
                summary.answered += not answer.is_error
                on_line(summary)
    return summary


def _started(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """So that an input that cannot be read shows before a download, and leaves no output."""
    return itertools.chain(list(itertools.islice(lines, 1)), lines)


def _identity(loading: dict[str, Any], options: GenerationArguments) -> dict[str, object]:
    """All that shapes the answers. Threads, workers and speculation do not."""
    checkpoint = open_model(loading["name"], loading.get("revision"))
    # Models may share their weights, and differ in a template or a default.
    texts = [repr(checkpoint.config(dict)), *map(checkpoint.text, SMALL_FILES)]
    return {
        "model": DiskCache.key(checkpoint.weights_identity(), texts),
        "weights": parse_weights(loading.get("weights", "auto")),
        "device": str(DeviceId.parse(loading["device"]).type),
        "variant": loading.get("variant", DEFAULT_VARIANT),
        **{name: loading.get(name) for name in ("context", "kv_dtype")},
        **{name: value for name, value in options.items() if value is not None},
        "seed": options.get("seed") or 0,
    }


@contextmanager
def _answerer(
    count: int | None, loading: dict[str, Any], options: GenerationArguments, progress: Progress
) -> Iterator[Answering]:
    if count is None:
        with closing(Answerer(llm.load(**loading, progress=progress), options)) as answerer:
            yield answerer.answer
        return
    progress(f"Starting {count:,} worker{'s' * (count > 1)}", None)
    share = Share.of(count, loading.get("threads"), loading["device"])
    from tilework.cluster.batching.workers import Workers

    paths = {key: portable_name(loading[key]) for key in ("name", "draft") if key in loading}
    with closing(Workers(count, share, loading | paths, options)) as workers:
        workers.gather()
        yield workers.answer


def _in_order(
    answer: Answering, lines: Iterator[tuple[int, str]], width: int
) -> Generator[tuple[str, Answer], None, None]:
    """A thread of its own reads, so that an input that is slow to come holds back no answer."""
    queue = SimpleQueue[tuple[str, Future[Answer]] | BaseException | None]()
    pool, room = ThreadPoolExecutor(width), threading.Semaphore(_LOOKAHEAD * width)

    def read() -> None:
        try:
            for number, line in lines:
                room.acquire()
                queue.put((line, pool.submit(answer, number, line)))
            queue.put(None)
        except BaseException as error:
            queue.put(error)

    threading.Thread(target=read, daemon=True).start()
    try:
        while (item := queue.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            yield item[0], item[1].result()
            room.release()
    finally:
        # The reader ends at its next line, which the pool refuses.
        pool.shutdown(wait=False, cancel_futures=True)
        room.release()
