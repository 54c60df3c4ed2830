"""Running any model over a text one operation at a time, with only the weights that each needs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import tilework.tensor as tw
from tilework.dtypes import DType, Quantized
from tilework.ir import Drop, Graph, Scalar
from tilework.llm.step import PAGE_TOKENS
from tilework.models import LanguageModel
from tilework.nn.functions import paged_attention
from tilework.nn.kv_cache import LayerCache, Placement
from tilework.runtime import get_device
from tilework.tensor import Tensor, TensorSpec
from tilework.tensor.lazy import stream
from tilework.tensor.tensor import apply

# Operations whose first operands are x[T, K] and a weight[N, K].
_PRODUCTS = ("linear", "grouped_linear")


def matrix_inputs(
    model: LanguageModel,
    read: Callable[[str], Tensor],
    sequences: Sequence[Sequence[int]],
    dtype: DType,
) -> Iterator[tuple[str, Tensor]]:
    """Each matrix's name and its inputs [T, K], as the model comes to them, the output layer last.

    `read` gives a parameter by its name. The products are taken in `dtype`.
    """
    graph = _trace(model, sequences, dtype)
    names = {x.id: name for x, name in zip(graph.inputs, model.named_parameters(), strict=False)}
    live = {
        x.id: Tensor.from_storage(np.frombuffer(data, np.uint8), x.shape, x.dtype)
        for x, data in zip(graph.inputs[len(names) :], graph.constants, strict=True)
    }

    def weight(id: int, dtype: DType) -> Tensor:
        x = read(names[id])
        return tw.dequantize(x, dtype=dtype) if isinstance(x.dtype, Quantized) else x.astype(dtype)

    operations = [op for op in graph.operations if not isinstance(op, Drop)]
    last_use = {x.id: op for op in operations for x in op.inputs()}
    for op in operations:
        ids = [x.id for x in op.inputs()]
        if op.name in _PRODUCTS and ids[1] in names:
            tw.evaluate(live[ids[0]])
            yield names[ids[1]], live[ids[0]]
            factors = live[ids[0]].astype(dtype), weight(ids[1], dtype)
            product = apply(op.name, *factors, *(live[id] for id in ids[2:]))
            live[op.results[0].id] = product.astype(DType.FP32)
            del factors, product
        elif op.name == "embedding" and ids[0] in names:
            rows = apply(op.name, read(names[ids[0]]), live[ids[1]], dtype=DType.FP32)
            live[op.results[0].id] = rows
        else:
            live |= {id: weight(id, DType.FP32) for id in ids if id in names}
            operands = [x if isinstance(x, Scalar) else live[x.id].value for x in op.operands]
            results = map(Tensor, stream.record_copy(op, operands, get_device()))
            live.update(zip((x.id for x in op.results), results, strict=True))
        for id in ids:
            if last_use[id] is op:
                live.pop(id, None)
    yield model.output_key, live[graph.outputs[0].id]


class _WholeSequences(LayerCache):
    """No later step needs these keys and values, so each layer's pages are gathered, not kept.

    In place of each token's slot, the placement has each slot's token.
    """

    def __init__(self, placement: Placement, dtype: DType) -> None:
        self.placement, self._dtype = placement, dtype

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        at = self.placement
        keys, values = (x.astype(self._dtype)[at.slots] for x in (k, v))
        pages = keys.permute_dims((0, 2, 3, 1)), values.permute_dims((0, 2, 1, 3))
        return paged_attention(q, *pages, at.positions, at.starts, at.page_table, **options)


def _trace(model: LanguageModel, sequences: Sequence[Sequence[int]], dtype: DType) -> Graph:
    """From the parameters, in FP32, to the last hidden states of all the tokens."""
    lengths = [len(tokens) for tokens in sequences]
    width = -(-max(lengths) // PAGE_TOKENS)
    positions = np.concatenate([np.arange(length) for length in lengths])
    starts = np.cumsum([0, *lengths])
    owners = np.minimum(starts[:-1, None] + np.arange(width * PAGE_TOKENS), starts[-1] - 1)
    table = np.arange(len(lengths) * width).reshape(-1, width)
    arrays = np.concatenate(sequences), positions, owners.reshape(-1, PAGE_TOKENS), starts, table
    tokens, *places = (tw.asarray(array, dtype=DType.INT32) for array in arrays)
    placement = Placement(*places)
    cache = _WholeSequences(placement, DType.FP32 if dtype is DType.FP32 else DType.FP16)
    specs = {name: TensorSpec(x.shape, DType.FP32) for name, x in model.named_parameters().items()}

    def hidden_states(*parameters: Tensor) -> Tensor:
        model.load_parameters(dict(zip(specs, parameters, strict=True)))
        rows = tw.arange(len(positions), dtype=DType.INT32)
        return model(tokens, placement.positions, [cache] * model.geometry.layers, rows)

    return tw.trace(hidden_states, *specs.values())
