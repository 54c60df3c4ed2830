"""A tensor's elements as text, reading only those that are shown."""

from typing import Any

import numpy as np

from tilework.dtypes import Quantized

# Up to this many elements, reading them all is quicker than compiling a kernel to pick some.
_MOST_READ = 1 << 22


def format_values(x: Any, prefix: str) -> str:
    """As NumPy prints an array, under its print options. Follows with the shape if that is lost."""
    options, shape = np.get_printoptions(), x.shape
    is_cut = x.size > options["threshold"]
    if is_cut and x.size > _MOST_READ:
        x, edge = (
            x.apply("dequantize", x) if isinstance(x.dtype, Quantized) else x,
            options["edgeitems"],
        )
        for axis, size in enumerate(shape):
            if size > 2 * edge:
                # One more than is shown, for NumPy to put its ellipsis in place of.
                whole = (slice(None),) * axis
                ends = x[(*whole, slice(edge + 1))], x[(*whole, slice(size - edge, None))]
                x = x.apply("concat", *ends, axis=axis)
    values = x.numpy()
    if values.dtype.kind not in "biu" and values.dtype.itemsize < 4 and values.dtype != np.float16:
        values = values.astype(np.int8 if "int" in values.dtype.name else np.float32)
    text = np.array2string(values, separator=", ", prefix=prefix, threshold=0 if is_cut else None)
    return f"{text}, shape={shape}" if is_cut or (x.size == 0 and len(shape) > 1) else text
