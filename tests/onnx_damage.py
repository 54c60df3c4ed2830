"""Seeded damage to the fields of an ONNX model, which leaves it a well-formed message."""

import math

import numpy as np
import onnx
from fuzzing import INTEGERS, TEXTS
from onnx import helper, numpy_helper
from onnx_models import floats, parse

_FLOATS = [0.0, -1.0, 0.5, 1e-30, 1e30, math.inf, math.nan]
_ATTRIBUTES = [0, -1, 2**40, 0.5, math.nan, "x", [1], [0.5, 2.0], ["x"], [-1, 2**62], [1] * 70]
_DTYPES = ["bool", "uint8", "int32", "int64", "float16", "float32", "float64"]


def nested_model():
    """With a function, a loop and a branch, which takes `x` of shape [3, 4]."""
    text = """(float[n, 4] x) => (y, all) {
        count = Constant<value_int = 2>()
        y, all = Loop(count, , x) <body = turn (int64 i, bool on, float[n, 4] a) => (on, b, b) {
            b = If(on) <
                then_branch = yes () => (c) { c = local.Twice<slope = 0.5>(a) },
                else_branch = no () => (d) { d = Mul(a, w) }
            >
        }>
    }
    <domain: "local", opset_import: ["" : 21]>
    Twice <slope> (p) => (r) { q = LeakyRelu<alpha: float = @slope>(p) r = Add(q, p) }
    """
    return parse(text, w=floats(4))


def damaged_model(original, rng):
    model = onnx.ModelProto()
    model.CopyFrom(original)
    messages = list(_messages(model))
    for _ in range(rng.choice([1, 1, 2])):
        rng.choice([_change_field, _change_attribute, _change_tensor])(messages, rng)
    return model


def feed_for(session):
    """Ones, in each input's declared type and shape as far as that is small."""
    feed = {}
    for x in session.get_inputs():
        shape = [min(size, 100) if isinstance(size, int) else 6 for size in x.shape[:6]]
        feed[x.name] = np.ones(shape, x.dtype.value if x.dtype.value in _DTYPES else "float32")
    return feed


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for each in value if field.is_repeated else [value]:
                yield from _messages(each)


def _integer(old, rng):
    return rng.choice([old // 2, old - 1, -old, rng.randrange(30), -(2**62), *INTEGERS])


def _change_field(messages, rng):
    message, field, value = rng.choice([(x, *pair) for x in messages for pair in x.ListFields()])
    if field.message_type and not field.is_repeated:
        return message.ClearField(field.name)
    place = rng.randrange(len(value)) if field.is_repeated else None
    if field.is_repeated and (field.message_type or rng.random() < 0.3):
        return value.pop(place) if rng.random() < 0.5 else value.extend([value[place]])
    old = value if place is None else value[place]
    if isinstance(old, str):
        nodes = [x for x in messages if isinstance(x, onnx.NodeProto)]
        new = rng.choice([*TEXTS, *(name for x in nodes for name in (*x.input, *x.output) * 3)])
    elif isinstance(old, bytes):
        new = rng.choice([b"", b"\xff" * len(old), old[1:], rng.randbytes(len(old))])
    else:
        new = rng.choice(_FLOATS) if isinstance(old, float) else _integer(old, rng)
    try:
        setattr(message, field.name, new) if place is None else value.__setitem__(place, new)
    except ValueError:
        message.ClearField(field.name)


def _change_attribute(messages, rng):
    """One that the node has or may have gets another value, mostly of the right type."""
    node = rng.choice([x for x in messages if isinstance(x, onnx.NodeProto)])
    known = {x.name: x.type for x in node.attribute}
    if onnx.defs.has(node.op_type):
        known |= {k: int(x.type) for k, x in onnx.defs.get_schema(node.op_type).attributes.items()}
    if not known:
        return _change_tensor(messages, rng)
    name = rng.choice(sorted(known))
    old = next((x for x in node.attribute if x.name == name), None) or node.attribute.add()
    kind, value = known[name] * (rng.random() < 0.7), rng.choice(_ATTRIBUTES)
    if kind == old.INT:
        value = _integer(old.i, rng)
    elif kind == old.FLOAT:
        value = rng.choice(_FLOATS)
    elif kind == old.INTS:
        value = list(old.ints) or [1] * rng.choice([1, 2, 4])
        value[rng.randrange(len(value))] = _integer(1, rng)
    return old.CopyFrom(helper.make_attribute(name, value))


def _change_tensor(messages, rng):
    """It stays whole, with another element, shape or type."""
    tensors = [x for x in messages if isinstance(x, onnx.TensorProto)]
    try:
        array = numpy_helper.to_array(tensor := rng.choice(tensors)).copy()
    except Exception:
        return _change_field(messages, rng)
    if rng.random() < 0.6 and array.size:
        new = _integer(1, rng) if array.dtype.kind in "iub" else rng.choice(_FLOATS)
        array.flat[rng.randrange(array.size)] = np.array(new).astype(array.dtype)
    elif rng.random() < 0.7:
        shape = rng.choice([(), (0,), array.shape[1:], (1, *array.shape), array.shape[::-1]])
        array = np.resize(array, shape)
    else:
        array = array.astype(rng.choice(_DTYPES))
    return tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
