"""Seeded damage to files, and a child process in which readers meet it under limits.

    def attempt(rng):
        path.write_bytes(damaged_bytes(original, rng))
        load(path).run()

    assert not campaign(attempt, range(200)).faults

`campaign(attempt, [seed])` repeats one case. `FUZZ_SCALE=20 pytest -k fuzz` tries 20 times as many.
"""

import copy
import math
import multiprocessing
import os
import random
import signal
import traceback
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tilework.errors import TileworkError

INTEGERS = [0, 1, -1, 2, 3, 7, 255, 2**16, 10**6, 2**31 - 1, 2**31, 2**32, 2**62, 2**63 - 1]
NUMBERS = [*INTEGERS, -(2**63), 2**64 - 1, 0.0, 0.5, -1.5, 1e-300, 1e300, math.inf, math.nan]
TEXTS = ["", " ", "x", "(", "\0", "é語", "../x", "1", "a" * 5000]
VALUES = [*NUMBERS, *TEXTS, None, True, False, [], {}, [None], [0], [[]], {"x": 1}]


def damaged_bytes(data, rng, within=None):
    """With a bit or an integer changed, a stretch lost or repeated, or its end cut off."""
    at = rng.randrange(within or len(data))
    width, length = rng.choice([1, 2, 4, 8]), rng.randint(1, 32)
    integer = (rng.choice(INTEGERS) % 256**width).to_bytes(width, "little")
    new, old = rng.choice(
        [
            *[(bytes([data[at] ^ 1 << rng.randrange(8)]), 1), (integer, width)] * 3,
            (b"", length),
            (data[at : at + length], 0),
            (b"", len(data)),
        ]
    )
    return data[:at] + new + data[at + old :]


def damaged_tree(tree, rng, values=VALUES):
    """Nested lists and dictionaries with one item changed, lost, repeated or taken from another."""
    tree = copy.deepcopy(tree)
    places = list(_places(tree, 1.0, rng))
    (parent, key, _), (other, other_key, _) = rng.choices(places, [x[2] for x in places], k=2)
    old, action = parent[key], rng.random()
    if action < 0.1:
        del parent[key]
    elif action < 0.15 and isinstance(parent, list):
        parent.insert(key, old)
    elif action < 0.3:
        parent[key] = copy.deepcopy(other[other_key])
    elif action < 0.8 and type(old) in (int, float):
        parent[key] = rng.choice([old + 1, old - 1, old * 2, old // 2, -old, *INTEGERS, *NUMBERS])
    else:
        parent[key] = copy.deepcopy(rng.choice(values))
    return tree


def _places(node, weight, rng):
    """The items of a long list share their chance, so that a vocabulary does not take it all."""
    keys = list(node) if isinstance(node, dict) else range(len(node))
    for key in rng.sample(keys, min(len(keys), 64)):
        yield node, key, weight
        if isinstance(child := node[key], dict | list) and child:
            yield from _places(child, weight * min(1, 4 / len(child)), rng)


@dataclass
class Outcome:
    accepted: int = 0
    refused: int = 0
    # By seed, each crash, hang, or exception that is not a `TileworkError`.
    faults: dict[int, str] = field(default_factory=dict)


def campaign(attempt, seeds, *, seconds=10, memory=2 << 30):
    """Call `attempt(random.Random(seed))` for each seed, in a fork that only a crash replaces.

    Each call may take `seconds` of processor time, and the process `memory` more bytes.
    """
    if not Path("/proc/self/statm").exists():
        pytest.skip("The limits need Linux.")
    if isinstance(seeds, range):
        seeds = range(seeds.start, seeds.start + len(seeds) * int(os.environ.get("FUZZ_SCALE", 1)))
    context, outcome, left = multiprocessing.get_context("fork"), Outcome(), list(seeds)
    while left:
        results, sender = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(attempt, left, sender, seconds, memory))
        with warnings.catch_warnings(), sender:
            warnings.simplefilter("ignore", DeprecationWarning)  # About forking beside threads.
            child.start()
        with results:
            while left:
                seed = left.pop(0)
                try:
                    result = results.recv()
                except EOFError:
                    child.join()
                    is_late = -child.exitcode in (signal.SIGPROF, signal.SIGALRM)
                    outcome.faults[seed] = "hang" if is_late else f"exit {child.exitcode}"
                    break
                outcome.accepted += result is True
                outcome.refused += result is False
                if isinstance(result, str):
                    outcome.faults[seed] = result
        child.join()
    return outcome


def _work(attempt, seeds, results, seconds, memory):
    import resource

    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + memory, used + memory))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Left to their default action, the timers also end a loop in native code.
    for number in (signal.SIGPROF, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    for seed in seeds:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        signal.alarm(math.ceil(30 * seconds))
        try:
            attempt(random.Random(seed))
            results.send(True)
        except TileworkError:
            results.send(False)
        except BaseException as error:  # A panic in Rust is no `Exception`.
            frames = traceback.extract_tb(error.__traceback__)
            frame = next((x for x in reversed(frames) if "tilework" in x.filename), frames[-1])
            results.send(f"{error!r:.200} at {Path(frame.filename).name}:{frame.lineno}")
