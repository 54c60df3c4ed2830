"""The example plugin, installed by pip into a folder that only these tests' processes see."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints import save_gpt2

import tilework as tw

PLUGIN = Path(__file__).parents[2] / "examples" / "plugin"
TILEWORK = Path(sys.executable).with_name("tilework")
X = torch.linspace(-3, 3, 1500)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "--target", folder, PLUGIN], check=True
    )

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(folder)}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_gpt2(tmp_path_factory.mktemp("gpt2"), n_layer=1)


USE = """
import json, sys
import tilework as tw

def squared(x):
    return tw.nn.relu(x) * tw.nn.relu(x)

def operations(device):
    kernels = tw.compiler.explain(tw.trace(squared, x), tw.runtime.get_device(device)).kernels
    return [choice.name for kernel in kernels for choice in kernel.operations]

x = tw.asarray(json.loads(sys.argv[1]), device="toy")
print(json.dumps({
    "gelu": tw.jit(tw.nn.gelu)(x).tolist(),
    "quick": tw.jit(tw.nn.gelu, variant="quick")(x).tolist(),
    "squared": squared(x).tolist(),
    "toy": operations("toy"),
    "cpu": operations("cpu"),
    "owns": tw.tile.TileTargetRegistry.instance().get("TOY") is x.device.target,
}))
"""


def test_its_target_variant_and_pattern_compute_on_its_device(run):
    found = json.loads(run(sys.executable, "-c", USE, json.dumps(X.tolist())))
    np.testing.assert_allclose(found["gelu"], torch.nn.functional.gelu(X), atol=1e-6)
    np.testing.assert_allclose(found["quick"], X * torch.sigmoid(1.702 * X), atol=1e-6)
    np.testing.assert_array_equal(found["squared"], X.relu() ** 2)
    assert found["toy"] == ["squared_relu"] != found["cpu"]
    assert found["owns"]


@pytest.mark.slow
def test_a_model_generates_on_its_device(run, folder):
    assert "toy:0" in run(TILEWORK, "devices")
    options = ["--raw", "--json", "--max-tokens=8", "--device=toy"]
    done = json.loads(run(TILEWORK, "generate", folder, "Hello", *options))
    assert done["token_ids"] == tw.llm.load(folder).generate("Hello", max_tokens=8).token_ids


@pytest.mark.slow
def test_its_target_and_variant_shape_a_models_kernels(run, folder):
    def tiles(*options):
        return run(TILEWORK, "explain", folder, "--stage=tile", *options)

    assert len({tiles(), tiles("--device=toy"), tiles("--variant=quick")}) == 3
