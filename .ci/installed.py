"""Brief checks of an installed Tilework, which `install` names as arguments."""

import importlib
import json
import signal
import subprocess
import sys
import urllib.request
from importlib.metadata import version

import numpy as np

import tilework as tw
from tilework import settings

rng = np.random.default_rng(0)
x, weight = (rng.normal(size=shape).astype(np.float32) for shape in [(67, 256), (512, 256)])


def check_softmax(found):
    powers = np.exp(x.astype(np.float64) @ weight.T / 16)
    np.testing.assert_allclose(found, powers / powers.sum(-1, keepdims=True), rtol=1e-4)


def softmax_on(device):
    function = tw.jit(lambda a, b: tw.nn.softmax(a @ b.T / 16, axis=-1))
    found = function(tw.asarray(x, device=device), tw.asarray(weight, device=device)).numpy()
    check_softmax(found)
    return found


def kernels():
    with settings.thread_limit(1):
        alone = softmax_on("cpu")
    with settings.thread_limit(3):
        np.testing.assert_array_equal(softmax_on("cpu"), alone)
    quantized = tw.quantize(tw.asarray(weight), tw.dtypes.INT4_BLOCKS)
    decoded = tw.dequantize(quantized).numpy()
    assert np.std(decoded - weight) < 0.12
    product = tw.nn.linear(tw.asarray(x), quantized).numpy()
    np.testing.assert_allclose(product, x @ decoded.T, atol=1e-3)


def missing():
    uses = {
        "cuda": lambda: tw.runtime.get_device("cuda"),
        "onnx": lambda: tw.onnx.load(b""),
        "opencl": lambda: tw.runtime.get_device("opencl"),
        "ray": lambda: tw.cluster.connect(),
        "serve": lambda: importlib.import_module("tilework.server"),
        "torch": lambda: tw.torch,
        "webgpu": lambda: tw.runtime.get_device("webgpu"),
    }
    for extra, use in uses.items():
        with np.testing.assert_raises_regex(tw.TileworkError, rf'pip install "\.\[{extra}\]"'):
            use()


def cuda():
    from tilework.backends.cuda.nvrtc import compile_source

    assert compile_source('extern "C" __global__ void f() {}', "f", "sm_80").cubin


def onnx():
    from onnx.parser import parse_model

    model = parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        scores (float[67, 256] x, float[512, 256] w) => (float[67, 512] y) {
            product = Gemm <alpha = 0.0625, transB = 1> (x, w)
            y = Softmax(product)
        }
    """)
    check_softmax(*tw.onnx.load(model).run(None, {"x": x, "w": weight}))


def opencl():
    softmax_on("opencl")


def ray():
    tw.cluster.connect()
    softmax_on("ray:0")


def serve():
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    command = ["tilework", "serve", model, "--weights", "int4", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Listening")).split()[-1]
            next(line for line in server.stderr if line.startswith("Ready"))
            body = {"model": model, "prompt": "One, two, three,", "max_tokens": 1, "temperature": 0}
            request = urllib.request.Request(
                f"{url}/v1/completions",
                json.dumps(body).encode(),
                {"Content-Type": "application/json"},
            )
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            assert json.load(opener.open(request))["choices"][0]["text"] == " four"
        finally:
            server.send_signal(signal.SIGTERM)
            server.communicate()


def torch():
    import torch

    function = torch.compile(lambda a, b: (a @ b.T / 16).softmax(-1), backend="tilework")
    check_softmax(function(torch.from_numpy(x), torch.from_numpy(weight)).numpy())


def webgpu():
    softmax_on("webgpu")


for name in sys.argv[1:]:
    globals()[name]()
    print(f"Python {sys.version.split()[0]}, llvmlite {version('llvmlite')}: {name} passed")
