"""Modules: objects whose attributes are a checkpoint's keys."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from tilework.dtypes import DType
from tilework.errors import ArgumentError, ShapeError
from tilework.nn import functions, norms
from tilework.tensor import Tensor, TensorSpec

# It is only a spec until it is loaded, so building a large model allocates nothing.
Parameter: TypeAlias = Tensor | TensorSpec


class Module:
    """Its attributes that are parameters, modules, or lists or dicts of those make up its names.

    `self.layers[0].norm.weight` is named "layers.0.norm.weight". An attribute that starts with an
    underscore has no name.
    """

    def named_parameters(self) -> dict[str, Parameter]:
        return {name: owner[key] for name, owner, key in _places(self, "")}

    def load_parameters(self, parameters: Mapping[str, Parameter]) -> None:
        """Replace the parameters with these names. A replacement may have another element type."""
        places = {name: (owner, key) for name, owner, key in _places(self, "")}
        for name, parameter in parameters.items():
            if name not in places:
                raise ArgumentError(
                    f"{type(self).__name__} has no parameter {name!r}. See `named_parameters`."
                )
            owner, key = places[name]
            if parameter.shape != owner[key].shape:
                raise ShapeError(
                    f"{name} must have shape {list(owner[key].shape)}, not "
                    f"{list(parameter.shape)}. Check that the weights are this model's."
                )
        for name, parameter in parameters.items():
            owner, key = places[name]
            owner[key] = parameter


def _places(value: Any, prefix: str) -> Iterator[tuple[str, Any, Any]]:
    """Each parameter's name, with the container and the key that it is stored under."""
    owner: Any = vars(value) if isinstance(value, Module) else value
    for key in owner if isinstance(owner, dict) else range(len(owner)):
        if str(key).startswith("_"):
            continue
        if isinstance(owner[key], Parameter):
            yield f"{prefix}{key}", owner, key
        elif isinstance(owner[key], Module | list | dict):
            yield from _places(owner[key], f"{prefix}{key}.")


def parameter(*shape: int) -> Parameter:
    """A parameter that has yet to be loaded."""
    return TensorSpec(shape, DType.FP32)


def loaded(parameter: Parameter) -> Tensor:
    if not isinstance(parameter, Tensor):
        raise ArgumentError(f"A parameter of {parameter} has no data. Call `load_parameters`.")
    return parameter


class Linear(Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.weight = parameter(out_features, in_features)
        self.bias = parameter(out_features) if bias else None

    def __call__(self, x: Tensor, *, dtype: DType | None = None) -> Tensor:
        bias = None if self.bias is None else loaded(self.bias)
        return functions.linear(x, loaded(self.weight), bias, dtype=dtype)


class Embedding(Module):
    def __init__(self, count: int, features: int) -> None:
        self.weight = parameter(count, features)

    def __call__(self, ids: Tensor, *, dtype: DType | None = None) -> Tensor:
        return functions.embedding(loaded(self.weight), ids, dtype=dtype)


class RMSNorm(Module):
    def __init__(self, features: int, eps: float = 1e-5) -> None:
        self.weight = parameter(features)
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return norms.rms_norm(x, loaded(self.weight), eps=self.eps)


class LayerNorm(Module):
    def __init__(self, features: int, eps: float = 1e-5) -> None:
        self.weight = parameter(features)
        self.bias = parameter(features)
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return norms.layer_norm(x, loaded(self.weight), loaded(self.bias), eps=self.eps)
