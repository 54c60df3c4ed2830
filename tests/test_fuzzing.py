import os
import random

from fuzzing import campaign, damaged_bytes, damaged_tree

from tilework.errors import FormatError


def test_a_campaign_tells_a_refusal_from_each_kind_of_fault():
    def refuse():
        raise FormatError("No.")

    def spin():
        while True:
            pass

    acts = [int, refuse, lambda: os._exit(3), spin, lambda: bytearray(1 << 32), lambda: 1 / 0]
    by_draw = {random.Random(seed).random(): act for seed, act in enumerate(acts)}
    outcome = campaign(lambda rng: by_draw[rng.random()](), [*range(6)], seconds=0.3)
    assert (outcome.accepted, outcome.refused) == (1, 1)
    kinds = [fault.partition("(")[0] for fault in outcome.faults.values()]
    assert kinds == ["exit 3", "hang", "MemoryError", "ZeroDivisionError"]


def test_damage_follows_its_seed_and_spares_the_original():
    tree = {"a": [1, 2, {"b": "c"}]}
    for damage, original in ((damaged_tree, tree), (damaged_bytes, bytes(range(64)))):
        first, again = ([repr(damage(original, random.Random(n))) for n in range(50)] for _ in "12")
        assert first == again and len(set(first)) > 25
    assert tree == {"a": [1, 2, {"b": "c"}]}
