import gc
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from conformance import assert_same, normal

import tilework as tw
from tilework.dtypes import DType, from_bits

TORCH_TYPES = {
    dtype: getattr(torch, {DType.FP8_E4M3: "float8_e4m3fn"}.get(dtype, dtype.value))
    for dtype in DType
    if not dtype.is_packed
}


class Legacy:
    """A producer or a consumer from before DLPack 1.0."""

    def __init__(self, array):
        self.array = array
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self):
        return self.array.__dlpack__()


@pytest.mark.parametrize("dtype", TORCH_TYPES, ids=str)
def test_every_type_that_pytorch_has_goes_both_ways(dtype):
    theirs = torch.arange(6.0).reshape(2, 3).to(TORCH_TYPES[dtype])
    for source in (theirs, Legacy(theirs), torch.utils.dlpack.to_dlpack(theirs)):
        ours = tw.from_dlpack(source)
        assert (ours.dtype, ours.tolist()) == (dtype, theirs.tolist())
    for source in (ours, Legacy(ours)):
        back = torch.from_dlpack(source)
        assert (back.dtype, back.tolist()) == (theirs.dtype, theirs.tolist())
    assert tw.from_dlpack(theirs.T).tolist() == theirs.T.tolist()


def test_fp4_is_in_pairs_for_pytorch():
    ours = tw.asarray([[0.5, -6, 1, 2], [3, 4, 0, 1.5]], dtype=tw.float4_e2m1)
    theirs = torch.from_dlpack(ours)
    assert theirs.dtype == torch.float4_e2m1fn_x2
    assert theirs.view(torch.uint8).tolist() == [[0xF1, 0x42], [0x65, 0x30]]
    assert_same(tw.from_dlpack(theirs).numpy(), ours.numpy())


def awkward_arrays():
    x = normal(4, 6)
    misaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1)
    return [x.T, x[::-1, ::2], np.broadcast_to(x[0], (3, 6)), misaligned]


def test_arrays_of_any_layout_are_taken():
    x = normal(4, 6)
    for array in (*awkward_arrays(), x[:0], np.asarray(x[1, 2])):
        for source in (array, array.__dlpack__(max_version=(1, 0))):
            assert_same(np.from_dlpack(tw.from_dlpack(source)), array)
    assert_same(tw.from_dlpack(x.astype(">f4")).numpy(), x)


def test_a_later_write_by_another_library_changes_nothing():
    source = torch.ones(4)
    x = tw.from_dlpack(source)
    pending = x + 1
    source += 5
    torch.from_dlpack(x).add_(5)
    torch.from_dlpack(Legacy(x)).add_(5)
    np.from_dlpack(x, copy=True)[:] = np.array(x)[:] = x.numpy()[:] = 7
    assert (x.tolist(), pending.tolist()) == ([1] * 4, [2] * 4)


def test_numpy_gets_a_view_that_it_cannot_write():
    x = tw.asarray(normal(4, 6))
    for view in (np.from_dlpack(x), np.asarray(x), np.asarray(x, copy=False)):
        assert view.ctypes.data == x.buffer.address
        with pytest.raises(ValueError, match="WRITEABLE"):
            view.flags.writeable = True


def test_without_a_copy_memory_is_shared_or_refused():
    theirs = torch.arange(9.0)[1:]
    ours = tw.from_dlpack(theirs, copy=False)
    assert torch.from_dlpack(ours, copy=False).data_ptr() == theirs.data_ptr()
    assert (ours * 2).tolist() == (theirs * 2).tolist()
    for array in (*awkward_arrays(), np.ones(2, ">f4")):
        with pytest.raises(BufferError, match="copy=False"):
            tw.from_dlpack(array, copy=False)


def test_tilework_never_writes_to_shared_memory():
    step = tw.jit(lambda x: x + 1, donate={0: 0})
    source = np.zeros(1 << 16, np.float32)
    for update in (step, lambda x: x.__setitem__(3, 1.0) or x):
        tw.evaluate(update(tw.from_dlpack(source, copy=False)))
        x = tw.asarray(source)
        view = np.from_dlpack(x)
        tw.evaluate(update(x))
        assert not source.any() and not view.any()


def test_shared_memory_lives_as_long_as_its_last_user():
    source = normal(1 << 16)
    expected, alive = source.copy(), weakref.ref(source)
    view = torch.from_dlpack(tw.from_dlpack(source.__dlpack__(), copy=False), copy=False)
    pooled = np.from_dlpack(tw.asarray(source))
    del source
    tw.evaluate(tw.asarray(-expected))
    assert_same(view.numpy().copy(), expected)
    assert_same(pooled, expected)
    del view
    gc.collect()
    assert alive() is None


def test_the_interpreter_exits_cleanly_while_memory_is_shared():
    code = (
        "import numpy as np, tilework as tw\n"
        "x = tw.from_dlpack(np.ones(1 << 16).__dlpack__(), copy=False)\n"
        "kept = [x, np.from_dlpack(x), tw.asarray([1], dtype=tw.bfloat16).__dlpack__()]\n"
        "kept.append(kept)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert done.stderr == b""


def test_other_devices_go_through_the_host(device):
    x = tw.from_dlpack(torch.arange(4), device=device)
    assert x.device is device
    assert np.from_dlpack(x, device="cpu").tolist() == np.asarray(x).tolist() == [0, 1, 2, 3]
    if x.__dlpack_device__() != (1, 0):
        for options in ({}, {"device": "cpu", "copy": False}):
            with pytest.raises(BufferError, match=str(device)):
                np.from_dlpack(x, **options)


def test_what_cannot_be_exchanged_is_explained():
    with pytest.raises(tw.TileworkError, match="complex64"):
        tw.from_dlpack(torch.ones(2, dtype=torch.complex64))
    with pytest.raises(tw.ExchangeError, match="type code 11"):
        tw.from_dlpack(torch.ones(2).to(torch.float8_e4m3fnuz))
    with pytest.raises(tw.ExchangeError, match="asarray"):
        tw.from_dlpack([1, 2])
    with pytest.raises(tw.ExchangeError, match="pairs"):
        torch.from_dlpack(tw.asarray([1, 2, 3], dtype=tw.float4_e2m1))
    with pytest.raises(tw.ExchangeError, match="dequantize"):
        torch.from_dlpack(tw.quantize(tw.ones((2, 32)), "mxfp4"))


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_tensors_of_every_type_pickle(protocol):
    tensors = [tw.asarray(from_bits(np.arange(9) % 2, dtype), dtype=dtype) for dtype in DType]
    tensors += [tw.quantize(tw.asarray(normal(2, 32)), "nvfp4"), tw.ones(()) + 1, tw.ones((0, 2))]
    for x, y in zip(tensors, pickle.loads(pickle.dumps(tensors, protocol)), strict=True):
        assert (y.type, y.device) == (x.type, x.device)
        assert_same(y.numpy(), x.numpy())
