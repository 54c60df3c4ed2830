"""Models on devices other than the default, and with variants other than the default."""

import subprocess
import sys

import numpy as np
import pytest
from checkpoints import (
    SMOLLM2_135M,
    mean_kl,
    random_tokens,
    reference_greedy,
    reference_logits,
    reference_model,
    save_llama,
)
from conformance.devices import simulated
from scarcity import only_free

import tilework as tw
from tilework.ops import OperationRegistry, pointwise, registry

# Past the end of the first page.
TOKENS = random_tokens(70)
GREEDY = {"max_tokens": 4, "ignore_eos": True}


@pytest.fixture
def gpu():
    return simulated("opencl")


def calls(monkeypatch, owner, name):
    """The arguments of each call of a method from now on."""
    seen, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (seen.append(args), method(*args))[1])
    return seen


def test_the_exact_mode_gives_transformers_logits_and_tokens(folder, device):
    model, reference = tw.llm.load(folder, device=device), reference_model(folder)
    np.testing.assert_allclose(model.logits(TOKENS), reference_logits(reference, TOKENS), atol=1e-4)
    expected = reference_greedy(reference, TOKENS, 4)
    first, again = (model.generate(TOKENS, **GREEDY) for _ in range(2))
    assert (first.token_ids, again.token_ids, again.cached_tokens) == (expected, expected, 69)


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["bf16", "int8", "int4"])
def test_narrow_weights_give_the_cpus_distribution(folder, gpu, weights):
    on_cpu, on_gpu = (tw.llm.load(folder, weights=weights, device=d) for d in ("cpu", gpu))
    assert mean_kl(on_cpu.logits(TOKENS), on_gpu.logits(TOKENS)) < 1e-3


@pytest.mark.parametrize("name", ["opencl", "webgpu"])
def test_a_real_model_gives_the_cpus_greedy_tokens(name):
    on_gpu, on_cpu = (
        tw.llm.load(SMOLLM2_135M, weights="fp32", device=device).generate("Once upon", max_tokens=6)
        for device in (simulated(name), "cpu")
    )
    assert on_gpu.token_ids == on_cpu.token_ids


def test_no_allocation_holds_more_than_one_weight(folder, gpu, monkeypatch):
    tw.llm.load(folder, device=gpu)
    allocations = calls(monkeypatch, gpu.device_memory, "allocate")
    model = tw.llm.load(folder, device=gpu)
    sizes = [nbytes for nbytes, *_ in allocations]
    assert max(sizes) < model.weight_bytes / 4
    assert sum(sizes) < model.weight_bytes + 1000


def test_a_generated_token_takes_one_upload_and_a_replay(folder, gpu, monkeypatch):
    model = tw.llm.load(folder, device=gpu, speculate=False, prefix_cache=False)
    model.generate(TOKENS, **GREEDY)
    uploads = calls(monkeypatch, gpu.device_memory, "upload")
    records = calls(monkeypatch, gpu, "record")
    model.generate(TOKENS[:60], max_tokens=10, ignore_eos=True)
    # One recording for the prompt, and one for all the tokens after it, on both pages.
    assert len(uploads) == 10
    assert len(records) <= 2


def test_the_kv_cache_grows_without_a_visit_to_the_host(folder, gpu, model, monkeypatch):
    on_gpu, long = tw.llm.load(folder, device=gpu), random_tokens(200)
    stream = on_gpu.stream(TOKENS[:9], max_tokens=12)
    opening, before = next(stream), on_gpu.kv_bytes
    downloads = calls(monkeypatch, gpu.device_memory, "download")
    assert on_gpu.generate(long, **GREEDY).token_ids == model.generate(long, **GREEDY).token_ids
    assert on_gpu.kv_bytes > before
    # The results of a step, and never a page.
    assert max(data.nbytes for *_, data in downloads) < 2000
    assert opening + "".join(stream) == model.generate(TOKENS[:9], max_tokens=12).text


def test_a_model_that_runs_out_of_memory_while_loading_leaves_none_behind(folder, gpu):
    needed = tw.llm.load(folder, device=gpu).weight_bytes
    with only_free(gpu, needed // 2):
        before = gpu.device_memory.usage.used_bytes
        with pytest.raises(tw.OutOfMemoryError, match="the device's"):
            tw.llm.load(folder, device=gpu)
        assert gpu.device_memory.usage.used_bytes == before


def test_a_kv_cache_that_cannot_grow_fails_only_the_long_prompt(folder, gpu):
    model = tw.llm.load(folder, device=gpu)
    expected = model.generate(TOKENS[:9], **GREEDY).token_ids
    with only_free(gpu, 300_000):
        with pytest.raises(tw.OutOfMemoryError, match=r"KV cache.*1,024 tokens.*kv_memory"):
            model.generate(random_tokens(1000))
        assert model.kv_bytes == 0
        assert model.generate(TOKENS[:9], **GREEDY).token_ids == expected


def test_a_named_device_overrides_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWORK_DEVICE", "npu")
    assert tw.llm.load(save_llama(tmp_path), device="cpu").generate(TOKENS, **GREEDY).token_ids
    with pytest.raises(tw.DeviceError, match="TILEWORK_DEVICE is 'npu'"):
        tw.llm.load(tmp_path)


@pytest.mark.slow
def test_a_variant_has_a_program_of_its_own(folder, monkeypatch):
    # A registry of this test's own, so that the change leaves with it.
    monkeypatch.setattr(registry, "_instance", None)
    monkeypatch.setattr(registry, "_fingerprint", registry.registry_fingerprint())
    OperationRegistry.instance().register("silu", lambda *_: pointwise(abs), variant="mine")
    plain, mine = (tw.llm.load(folder, variant=name).logits(TOKENS) for name in ("default", "mine"))
    assert not np.allclose(plain, mine)
    with pytest.raises(tw.ArgumentError, match=r"'mien'.*default.*mine"):
        tw.llm.load(folder, variant="mien")


ON_THE_CPU = """
import sys
import tilework as tw
tw.llm.load(sys.argv[1]).generate("Hello", max_tokens=2)
print(*sys.modules)
"""


def test_generating_on_the_cpu_loads_no_gpu_library(folder):
    modules = subprocess.check_output([sys.executable, "-c", ON_THE_CPU, folder], text=True).split()
    assert not {"pyopencl", "wgpu", "cuda", "tilework.backends.gpu.device"}.intersection(modules)
