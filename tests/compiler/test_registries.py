"""The registries decide what runs, and `explain` says what they decided."""

import json
import subprocess
import sys

import numpy as np
import pytest
from checkpoints import save_llama
from numpy.testing import assert_array_equal

import tilework as tw
from tilework import nn, tile
from tilework.compiler import explain
from tilework.ops import Decomposition, FusedOpMeta, Kernel, Pattern, TypeID, pointwise
from tilework.runtime import DeviceType

X = np.arange(-8, 8, dtype=np.float32).reshape(4, 4)
ON_CPU = TypeID(device_type=DeviceType.CPU)


@tile.kernel
def doubling(out, x):
    for at in tile.grid(*out.shape):
        out[at] = x[at] * 2


DOUBLINGS = {
    "element": pointwise(lambda x: x * 2),
    "kernel": Kernel(doubling),
    "decomposition": Decomposition(lambda x: x * 2),
}


def always(implementation):
    return lambda context, precision: implementation


def gated(x):
    return nn.silu(nn.linear(x, x)) * nn.linear(x, x.T)


def explained(function, **options):
    return explain(tw.trace(function, tw.asarray(X)), tw.runtime.get_device(), **options)


def choices(function, **options):
    reports = explained(function, **options).kernels
    return {choice.name: choice for report in reports for choice in report.operations}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("llama"), num_hidden_layers=1)


@pytest.mark.parametrize("form", DOUBLINGS)
def test_a_replacement_runs_though_the_original_is_cached_and_in_a_pattern(operations, form):
    tw.evaluate(gated(tw.asarray(X)))
    operations.register("silu", always(DOUBLINGS[form]), replace=True)
    assert_array_equal(gated(tw.asarray(X)), X @ X.T * 2 * (X @ X))


def test_a_pattern_yields_to_a_more_specific_entry_until_it_is_as_specific(operations):
    entries = {entry.name: entry for entry in operations.entries()}
    assert "gated_linear" in choices(gated)
    operations.register("linear", entries["linear"].factory, ON_CPU)
    assert "gated_linear" not in choices(gated)
    operations.register("gated_linear", entries["gated_linear"].factory, ON_CPU)
    assert "gated_linear" in choices(gated)
    operations.register("silu", entries["silu"].factory, variant="mine")
    assert "gated_linear" in choices(gated)
    assert "gated_linear" not in choices(gated, variant="mine")


def test_a_variant_is_used_where_it_exists_and_the_default_elsewhere(operations):
    def function(x):
        return -nn.relu(x)

    operations.register("relu", always(DOUBLINGS["element"]), variant="mine")
    assert_array_equal(tw.jit(function, variant="mine")(tw.asarray(X)), -2 * X)
    assert_array_equal(tw.jit(function)(tw.asarray(X)), -np.maximum(X, 0))
    chosen = choices(function, variant="mine")
    assert (chosen["relu"].variant, chosen["negative"].variant) == ("mine", "default")
    assert "fell back" in chosen["negative"].reason


def test_a_users_pattern_runs_on_the_inputs_that_it_prepares(operations):
    fused = Kernel(doubling, prepare=lambda x: [x.astype(tw.int32)])
    operations.register("doubling", always(fused))
    # `tan` has no entry, and needs none inside a match.
    operations.register_fused(FusedOpMeta(Pattern("abs", Pattern("tan", "x")), "doubling"))
    assert_array_equal(abs(tw.tan(tw.asarray(X / 2))), np.trunc(X / 2) * 2)
    assert choices(lambda x: abs(tw.tan(x)))["doubling"].fusion == "pattern of tan, abs"


@pytest.mark.parametrize(
    ("build", "cause"),
    [(lambda x: x.apply("relu", x), "`relu` never ends"), (lambda x: x[0], r"gives FP32\[4\]")],
)
def test_a_wrong_decomposition_is_named(operations, build, cause):
    operations.register("relu", always(Decomposition(build)), replace=True)
    with pytest.raises(tw.CompileError, match=cause):
        nn.relu(tw.asarray(X)).numpy()


def test_explain_shows_each_fusion_and_stage():
    explanation = explained(lambda x: tw.sqrt(tw.sum(x * x, axis=0)))
    (report,) = explanation.kernels
    roles = ["prologue of reduce_add"] * 2 + ["kernel"] + ["epilogue of reduce_add"] * 2
    assert [c.fusion for c in report.operations] == roles
    assert explanation.memory.strip() == f"buffer1 = {report.name}(buffer0)"
    assert list(report.listings()) == ["tile", "loop", "llvm", "assembly"]
    assert all("sqrt" in text for text in [explanation.graph, *report.listings().values()])


GENERATE = """
import json, sys
import tilework as tw
from tilework.backends.cpu.target import CpuTarget
tw.tile.TileTargetRegistry.instance().register_target("CPU", CpuTarget("CPU", features=()))
model = tw.llm.load(sys.argv[1])
tokens = model.generate([1, 2, 3], max_tokens=4).token_ids
print(json.dumps([tokens, [kernel.name for kernel in model.program.kernels]]))
"""


def test_a_target_that_registers_first_changes_the_program_that_generates(llama):
    model = tw.llm.load(llama)
    command = [sys.executable, "-c", GENERATE, llama]
    tokens, kernels = json.loads(subprocess.check_output(command))
    assert tokens == list(model.generate([1, 2, 3], max_tokens=4).token_ids)
    # A kernel's name holds a digest of its code.
    assert kernels != [kernel.name for kernel in model.program.kernels]


def test_replacing_part_of_a_pattern_changes_the_program_that_generates(llama, operations):
    before = tw.llm.load(llama).logits([1, 2, 3])
    operations.register("silu", always(DOUBLINGS["element"]), replace=True)
    assert not np.allclose(tw.llm.load(llama).logits([1, 2, 3]), before)
