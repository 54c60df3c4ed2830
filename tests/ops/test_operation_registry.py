import itertools
import subprocess
import sys

import pytest

from tilework.dtypes import DType
from tilework.errors import RegistryError
from tilework.ops.registry import OperationRegistry, Precision, TypeID, registry_fingerprint
from tilework.runtime import DeviceType, get_device

CPU, CUDA = DeviceType.CPU, DeviceType.CUDA
FLOATS, INTEGERS = (DType.FP32, DType.FP32), (DType.INT8, DType.INT8)


@pytest.fixture
def registry():
    return OperationRegistry()


def echo(context, precision):
    return context, precision


def test_type_ids_compare_and_hash_by_value():
    assert len({TypeID(FLOATS, CPU), TypeID(list(FLOATS), CPU), TypeID(FLOATS), TypeID(())}) == 3


@pytest.mark.parametrize("inputs", range(4))
def test_create_builds_for_the_context_and_precision_with_any_number_of_inputs(registry, inputs):
    context, dtypes = get_device().context, (DType.FP32,) * inputs
    registry.register("mix", echo, TypeID(dtypes, CPU))
    assert registry.create("mix", dtypes, context) == (context, Precision.ACCURACY)
    assert registry.create("mix", dtypes, context, precision=Precision.SPEED)[1] is Precision.SPEED


def test_the_most_specific_entry_wins_whatever_the_order_of_registration():
    ranking = [TypeID(FLOATS, CPU), TypeID(None, CPU), TypeID(FLOATS), TypeID()]
    for order in itertools.permutations(ranking):
        registry = OperationRegistry()
        for type_id in [TypeID(INTEGERS, CPU), *order, TypeID(FLOATS, CUDA)]:
            registry.register("add", echo, type_id)
        for type_id in ranking:
            entry = registry.resolve("add", FLOATS, CPU)
            assert entry.type_id == type_id
            assert ("portable" if type_id == TypeID() else "specific") in entry.reason
            assert registry.unregister("add", type_id) == entry
        assert not registry.has("add", FLOATS, CPU)


def test_a_variant_is_used_where_it_applies_and_falls_back_elsewhere(registry):
    registry.register("add", echo, TypeID(None, CPU))
    registry.register("add", echo, TypeID(FLOATS), "fast")
    assert registry.resolve("add", FLOATS, CPU).variant == "default"
    assert registry.resolve("add", FLOATS, CPU, "fast").variant == "fast"
    fallen = registry.resolve("add", INTEGERS, CPU, "fast")
    assert fallen.variant == "default"
    assert "fell back" in fallen.reason
    assert not registry.has("add", FLOATS, CUDA)


def test_a_key_is_registered_once_unless_replacement_is_asked_for(registry):
    registry.register("add", echo)
    with pytest.raises(RegistryError, match="replace=True"):
        registry.register("add", print)
    registry.register("add", print, replace=True)
    assert [entry.factory for entry in registry.entries()] == [print]


def test_a_missing_operation_names_what_was_asked_for_and_what_exists(registry):
    registry.register("linear", echo, TypeID(FLOATS, CUDA))
    with pytest.raises(RegistryError, match=r"linear.*INT8, INT8.*cpu.*FP32, FP32.*cuda"):
        registry.resolve("linear", INTEGERS, CPU)
    with pytest.raises(RegistryError, match=r"lineal.*linear"):
        registry.resolve("lineal", FLOATS, CUDA)
    with pytest.raises(RegistryError):
        registry.unregister("linear")


def test_a_private_registry_leaves_the_fingerprint_alone(registry):
    before = registry_fingerprint()
    registry.register("add", echo)
    assert registry_fingerprint() == before


def test_the_fingerprint_is_shared_between_processes_until_user_code_changes_the_registry():
    script = """
from tilework.ops.registry import OperationRegistry, registry_fingerprint
print(registry_fingerprint())
registry = OperationRegistry.instance()
print(registry_fingerprint())
registry.register("mine", print)
print(registry_fingerprint())
registry.unregister_fused(registry.fused()[0])
print(registry_fingerprint())
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", script]).splitlines() for _ in range(2)
    )
    assert len({*first[:2], *second[:2]}) == 1
    assert len({*first, *second}) == 5
