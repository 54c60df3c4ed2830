"""The signature of a model's one Program, on which its tracer and the engine agree.

The Program runs one step over a flat batch of tokens from any number of requests. Its inputs are
`STEP_INPUTS`, then each layer's key pages and value pages, then the weights, then the graph's
constants. Its outputs are the logits and the sampled token of each row, then the pages, which it
updates in place.
"""

from tilework.dtypes import DType
from tilework.ir import Shape, symbol

PAGE_TOKENS = 64

TOKENS = symbol("tokens")
SPANS = symbol("spans")
TABLE_WIDTH = symbol("table_width")
ROWS = symbol("rows")
PAGES = symbol("pages")

STEP_INPUTS: dict[str, tuple[DType, Shape]] = {
    "tokens": (DType.INT32, (TOKENS,)),
    "positions": (DType.INT32, (TOKENS,)),
    # Where each token's key and value go: its page times `PAGE_TOKENS`, plus its place there.
    "slots": (DType.INT32, (TOKENS,)),
    # Span b is the tokens from starts[b] to starts[b + 1], all of one request.
    "starts": (DType.INT32, (SPANS + 1,)),
    "page_table": (DType.INT32, (SPANS, TABLE_WIDTH)),
    # The tokens whose successors are wanted, and how to sample each.
    "rows": (DType.INT32, (ROWS,)),
    "temperature": (DType.FP32, (ROWS,)),
    "top_k": (DType.INT32, (ROWS,)),
    "top_p": (DType.FP32, (ROWS,)),
    "seeds": (DType.INT64, (ROWS,)),
}
