"""How far a converted model's predictions lie from those of its original."""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np

import tilework.tensor as tw
from tilework import nn
from tilework.dtypes import DType
from tilework.llm.calibration.forward import matrix_inputs
from tilework.llm.calibration.source import Source
from tilework.llm.model import Model


def compare(
    source: Source, model: Model, sequences: Sequence[list[int]]
) -> tuple[float, float, float]:
    """The mean KL divergence, the model's perplexity, and the original's.

    The original runs in FP32 a layer at a time, so it need not fit in memory.
    """
    ((name, hidden),) = deque(matrix_inputs(source.model, source.read, sequences, DType.FP32), 1)
    output = source.read(name)
    totals, start = np.zeros(3), 0
    for tokens in sequences:
        logits = source.model.capped(nn.linear(hidden[start : start + len(tokens) - 1], output))
        expected = nn.log_softmax(logits)
        actual = nn.log_softmax(tw.asarray(model.logits(tokens[:-1])))
        successors = tw.asarray(tokens[1:])[:, None]
        terms = (
            tw.sum(tw.exp(expected) * (expected - actual), axis=1),
            *(-tw.take_along_axis(x, successors, axis=1) for x in (actual, expected)),
        )
        totals += [np.asarray(x).sum(dtype=np.float64) for x in terms]
        start += len(tokens)
    divergence, loss, original_loss = totals / (start - len(sequences))
    return float(divergence), math.exp(loss), math.exp(original_loss)
