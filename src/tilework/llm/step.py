"""The signature of a model's one Program, on which its tracer and the engine agree.

The Program runs one step over a flat batch of tokens from any number of requests. Its inputs are
`STEP_INPUTS`, then each layer's key pages and value pages, then the weights, then the graph's
constants. Its outputs are each row's logits, then its sampled token as `nn.score_tokens` reports
it, then the pages, which it updates in place.
"""

from tilework.dtypes import DType
from tilework.ir import Shape, symbol

PAGE_TOKENS = 64
# The most tokens whose log-probabilities a row reports beside its own.
MOST_LOGPROBS = 20

TOKENS = symbol("tokens")
SPANS = symbol("spans")
TABLE_WIDTH = symbol("table_width")
ROWS = symbol("rows")
ENTRIES = symbol("entries")
MASK_WORDS = symbol("mask_words")
PAGES = symbol("pages")

STEP_INPUTS: dict[str, tuple[DType, Shape]] = {
    "tokens": (DType.INT32, (TOKENS,)),
    "positions": (DType.INT32, (TOKENS,)),
    # Where each token's key and value go: its page times `PAGE_TOKENS`, plus its place there.
    "slots": (DType.INT32, (TOKENS,)),
    # Span b is the tokens from starts[b] to starts[b + 1], all of one request.
    "starts": (DType.INT32, (SPANS + 1,)),
    "page_table": (DType.INT32, (SPANS, TABLE_WIDTH)),
    # The tokens whose successors are wanted, and the fields of each one's `Sampling`.
    "rows": (DType.INT32, (ROWS,)),
    "temperature": (DType.FP32, (ROWS,)),
    "top_k": (DType.INT32, (ROWS,)),
    "top_p": (DType.FP32, (ROWS,)),
    "min_p": (DType.FP32, (ROWS,)),
    "seed": (DType.INT64, (ROWS,)),
    "repetition_penalty": (DType.FP32, (ROWS,)),
    "presence_penalty": (DType.FP32, (ROWS,)),
    "frequency_penalty": (DType.FP32, (ROWS,)),
    "logprobs": (DType.INT32, (ROWS,)),
    # The logits that a bias or a penalty changes, as `nn.penalize` takes them.
    "entry_starts": (DType.INT32, (ROWS + 1,)),
    "entry_tokens": (DType.INT32, (ENTRIES,)),
    "entry_counts": (DType.INT32, (ENTRIES,)),
    "entry_biases": (DType.FP32, (ENTRIES,)),
    # The tokens that a grammar allows, as `nn.mask_tokens` takes them.
    "mask_starts": (DType.INT32, (ROWS,)),
    "masks": (DType.INT32, (MASK_WORDS,)),
}
