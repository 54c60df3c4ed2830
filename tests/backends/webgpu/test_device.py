import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from checkpoints import random_tokens, reference_greedy, reference_model, save_llama
from conformance import assert_same, normal, run
from conformance.accuracy import BOUNDS, beyond_bounds
from conformance.devices import simulated

import tilework as tw
from tilework.backends import webgpu
from tilework.errors import DeviceError, UnsupportedError
from tilework.runtime import DeviceRegistry


@pytest.fixture
def discover(gpu, monkeypatch):
    """Gives the names of the devices that are found among these adapters."""
    from tilework.backends.webgpu import device

    def find(*kinds):
        adapters = [SimpleNamespace(info={"backend_type": a, "adapter_type": b}) for a, b in kinds]
        monkeypatch.setattr(device.wgpu.gpu, "enumerate_adapters_sync", lambda: adapters)
        registry = DeviceRegistry()
        device.discover(registry)
        return list(map(str, registry.list_device_ids()))

    return find


def test_adapters_are_named_for_their_api_and_opengl_is_left_out(discover):
    assert discover(("Metal", "IntegratedGPU")) == ["metal:0"]
    found = discover(("Vulkan", "CPU"), ("OpenGL", "CPU"), ("Vulkan", "DiscreteGPU"))
    assert found == ["webgpu:0", "webgpu:1"]
    with pytest.raises(DeviceError, match="Vulkan driver"):
        discover(("OpenGL", "CPU"))


def test_without_wgpu_the_error_names_the_extra(monkeypatch):
    registry = DeviceRegistry()
    monkeypatch.setattr(DeviceRegistry, "instance", lambda: registry)
    monkeypatch.setitem(sys.modules, "wgpu", None)
    monkeypatch.delitem(sys.modules, "tilework.backends.webgpu.device", raising=False)
    webgpu.register()
    with pytest.raises(DeviceError, match=r"\.\[webgpu\]"):
        registry.get_device("metal")


def test_a_driver_that_cuts_loops_short_is_refused(gpu, lesser, monkeypatch):
    from tilework.backends.webgpu import device

    if "llvmpipe" not in gpu.properties.name:
        pytest.skip("Only software drivers are checked.")
    monkeypatch.setattr(device, "_LONG_LOOP", device._LONG_LOOP.replace("100000u", "65535u"))
    with pytest.raises(DeviceError, match="newer Mesa"):
        lesser()


def test_a_missing_type_is_named(lesser):
    with pytest.raises(UnsupportedError, match="INT64"):
        run(lesser(["shader-int64"]), tw.exp, normal(3))
    with pytest.raises(UnsupportedError, match="FP64"):
        run(lesser(["shader-f64"]), tw.exp, np.ones(3))


@pytest.mark.parametrize("type", [np.int8, np.float16, np.float32, np.int64])
def test_kernels_read_and_write_across_chunks(chunked, type):
    x = np.random.default_rng(0).integers(-50, 50, (71, 67)).astype(type)
    assert_same(run(chunked, lambda x: x.T + x.reshape(67, 71), x), x.T + x.reshape(67, 71))


@pytest.mark.parametrize("offset", [2, 4094, 8192])
def test_a_view_anywhere_in_a_block_is_updated_in_place(chunked, offset):
    expected = np.arange(8000, dtype=np.int16)
    whole = chunked.device_memory.wrap(expected.view(np.uint8))
    view = tw.Tensor.from_buffer(whole.view(offset, 6002), [3001], tw.int16, chunked, owned=True)
    triple = tw.jit(lambda x: x * 3, donate={0: 0})
    expected[offset // 2 :][:3001] *= 3
    assert_same(triple(view).numpy(), expected[offset // 2 :][:3001])
    assert_same(whole.read().view(np.int16), expected)


def test_a_buffer_may_be_larger_than_the_adapters_own_binding(gpu):
    columns = 1024
    rows = gpu.device_memory.chunk_bytes // (4 * columns) + 2
    if rows > 1 << 17:
        pytest.skip("This adapter's bindings are too large to fill in a quick test.")
    table = np.arange(rows * columns, dtype=np.int32).reshape(rows, columns)
    picks = np.array([0, rows - 3, rows - 2, rows - 1])
    assert_same(
        run(gpu, lambda table, picks: tw.take(table, picks, axis=0), table, picks), table[picks]
    )


def test_too_many_bindings_are_an_error_that_says_so(chunked):
    with pytest.raises(UnsupportedError, match="bindings of up to"):
        run(chunked, tw.negative, normal(1 << 20))


def test_threads_share_a_device(gpu):
    def double(seed):
        x = normal(1000, seed=seed)
        assert_same((tw.asarray(x, device=gpu) * 2).numpy(), x * 2)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(double, range(16)))


@pytest.fixture(scope="module")
def like_metal(lesser):
    return lesser(["shader-f64"], max_storage_buffers_per_shader_stage=29)


def test_maths_needs_no_fp64(like_metal):
    bounds = {name: BOUNDS[name][np.float64] for name in ("sin", "cos", "pow")}
    assert beyond_bounds(like_metal, np.float32, bounds) == []


@pytest.mark.slow
def test_a_llama_needs_no_fp64(like_metal, tmp_path):
    folder, prompt = save_llama(tmp_path), random_tokens(11)
    model = tw.llm.load(folder, device=like_metal)
    expected = reference_greedy(reference_model(folder), prompt, 8)
    assert model.generate(prompt, max_tokens=8).token_ids == expected
    assert model.generate(prompt, max_tokens=2, temperature=1.0, top_p=0.9, seed=0).token_ids


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["bf16", "int4"])
def test_narrow_tiles_of_a_wide_head_fit_in_shared_memory(lesser, tmp_path, monkeypatch, weights):
    # Lavapipe runs kernels that take too much, so their sizes are looked at.
    device, sizes = lesser(["shader-f64"], max_compute_workgroup_storage_size=32 << 10), []
    load = device.load_kernel
    monkeypatch.setattr(device, "load_kernel", lambda x: sizes.append(x.scratch_bytes) or load(x))
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
    folder = save_llama(tmp_path, hidden_size=256, intermediate_size=128, **heads)
    # The CPU rounds the inputs of quantized weights, and so computes something else.
    other = simulated("opencl") if weights == "int4" else "cpu"
    models = [tw.llm.load(folder, weights=weights, device=each) for each in (device, other)]
    ours, expected = (model.generate(random_tokens(70), max_tokens=3) for model in models)
    assert ours.token_ids == expected.token_ids
    assert max(sizes) <= 32 << 10
