"""A Program in memory, as native code reads it. Everything is a word of eight bytes.

A kernel is `count = kernel(launch, thread, first, last)`: it runs the tasks from `first` up to
`last`, and gives the number that the launch has. An empty range only counts them.
"""

import enum

WORD = 8


class Job(enum.IntEnum):
    """Offsets in the header of a run."""

    LAUNCHES = 0 * WORD
    SLOTS = 1 * WORD
    SCRATCH = 2 * WORD
    SCRATCH_PER_THREAD = 3 * WORD
    OUT_OF_RANGE = 4 * WORD
    SIZE = 5 * WORD


class Launch(enum.IntEnum):
    """Offsets in an entry of the launch list."""

    KERNEL = 0 * WORD
    JOB = 1 * WORD
    # The offset, in the job's slots, of each of the kernel's arguments.
    ARGUMENTS = 2 * WORD
    # The offset, in the list, of the next launch that waits for this one.
    PHASE_END = 3 * WORD
    # How many tasks it has, written when its phase opens.
    TASKS = 4 * WORD
    SIZE = 5 * WORD
