"""Tilework as a standard ONNX back end. Both this module and its `Backend` serve as one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from tilework.errors import ArgumentError, TileworkError, UnsupportedError
from tilework.onnx.parsing import parse
from tilework.onnx.session import Session, load
from tilework.onnx.source import Source
from tilework.runtime import get_device


class BackendRep(base.BackendRep):
    def __init__(self, session: Session) -> None:
        self.session = session
        self._outputs = base.namedtupledict("Outputs", [x.name for x in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes inputs by name, in order, or one alone. Gives outputs by both name and place."""
        feed = _by_name([x.name for x in self.session.get_inputs()], inputs)
        return self._outputs(*self.session.run(None, feed))


class Backend(base.Backend):
    """A device is one of Tilework's, in any case. Options are those of `load`."""

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            parse(Source(model))
        except UnsupportedError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        # ONNX's test runner passes its tolerances too.
        options = {name: kwargs[name] for name in kwargs.keys() & {"precision", "threads"}}
        return BackendRep(load(model, device=device, **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        given = _by_name([name for name in node.input if name], inputs)
        feed = {name: np.asarray(x) for name, x in given.items()}
        arguments = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        newest = 1 if node.domain else onnx.defs.onnx_opset_version()
        opset = helper.make_opsetid(node.domain, kwargs.get("opset_version", newest))
        graph = helper.make_graph([node], node.op_type, arguments, results)
        model = helper.make_model(graph, opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(feed)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            get_device(device)
        except TileworkError:
            return False
        return True


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if not isinstance(inputs, Mapping):
        listed = inputs if isinstance(inputs, list | tuple) else [inputs]
        if len(listed) != len(names):
            raise ArgumentError(f"Got {len(listed)} inputs. Give one for each of {list(names)}.")
        inputs = dict(zip(names, listed, strict=True))
    return {
        name: onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x
        for name, x in inputs.items()
    }


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = run = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
