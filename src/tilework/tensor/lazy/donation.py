"""Writing in place, where nothing could tell it from writing to a copy."""

import signal
import sys
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tilework.tensor.lazy.values import Recording, Value

# A smaller buffer is copied sooner than it is proved to be free.
_SMALLEST_DONATION = 64 << 10


def find_donations(recording: Recording, outputs: Sequence[Value]) -> tuple[tuple[int, int], ...]:
    """Pairs of a leaf that ends with this recording, and the output that is its next state."""
    spare = {id(x): place for place, x in enumerate(recording.leaves) if _may_be_spare(x)}
    if not spare:
        return ()
    for exposed in _exposed(recording, outputs):
        spare.pop(exposed, None)
    donations = []
    for target, output in enumerate(outputs):
        source = spare.get(earlier := _earlier_state(output))
        if source is not None and recording.leaves[source].type == output.type:
            donations.append((source, target))
            del spare[earlier]
    return tuple(sorted(donations))


def _may_be_spare(leaf: Value) -> bool:
    return (
        leaf.is_replaced
        and leaf.owns_buffer
        and leaf.buffer is not None
        and leaf.buffer.nbytes >= _SMALLEST_DONATION
        and not leaf.handles
    )


def _earlier_state(value: Value) -> int:
    """The identity of the value that a chain of updates started from."""
    while (step := value.step) is not None and step.inputs:
        if not (step.form.is_elementwise or step.form.is_write or step.form.name == "reshape"):
            break
        value = step.inputs[0]
    return id(value)


def _exposed(recording: Recording, outputs: Sequence[Value]) -> set[int]:
    """The identities of the values that something may still read once `outputs` are computed.

    A pending step, a view, a compiled function or another thread that needs a value refers to it,
    so a value is private if the recording accounts for all the references to it.
    """
    uses = Counter(id(x) for step in recording.steps for x in step.inputs)
    (listed,) = map(sys.getrefcount, [object()])
    finished = set(map(id, outputs))
    queue = [
        values[place]
        for values in (recording.leaves, recording.computed)
        for place, count in enumerate(list(map(sys.getrefcount, values)))
        if count > listed + uses[id(values[place])]
    ]
    exposed = set()
    for value in queue:
        if id(value) not in finished and id(value) not in exposed:
            exposed.add(id(value))
            queue += step.inputs if (step := value.step) else ()
    return exposed


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C, which would leave a buffer holding neither its old state nor its new."""
    if threading.current_thread() is not threading.main_thread() or not signal.getsignal(
        signal.SIGINT
    ):
        yield
        return
    caught: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, frame: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            signal.raise_signal(signal.SIGINT)
