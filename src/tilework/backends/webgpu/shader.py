"""A kernel's WGSL, which is complete once it is known how many chunks each buffer has."""

from collections.abc import Iterator, Sequence

import msgspec

ENTRY = "tile_kernel"


class Binding(msgspec.Struct, frozen=True):
    """A buffer that the kernel uses, through `load_N`, `store_N` and `merge_N` for argument N."""

    argument: int
    # Set if the kernel writes parts of words, whose other parts other threads may be writing.
    is_atomic: bool


class Shader(msgspec.Struct, frozen=True):
    """Group 0 holds the bindings' chunks, in order.

    Group 1 holds 64 bits of zeros, and then 64 for each argument: a scalar's bits, or where a
    buffer starts in its first chunk.
    """

    body: str
    bindings: tuple[Binding, ...]

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Shader":
        return msgspec.msgpack.decode(data, type=cls)

    def text(self, chunk_counts: Sequence[int], chunk_bytes: int) -> str:
        lines, first = list[str](), 0
        for binding, count in zip(self.bindings, chunk_counts, strict=True):
            lines += _accessors(binding, range(first, first + count), chunk_bytes)
            first += count
        return "\n".join([*lines, self.body])


# Each accessor's head, and its statements for `{word}`. `at` counts bytes.
_LOAD, _STORE = "load_{}(at: i64) -> u32", "store_{}(at: i64, bits: u32)"
_PLAIN = {_LOAD: "return {word};", _STORE: "{word} = bits;"}
_ATOMIC = {
    _LOAD: "return atomicLoad(&{word});",
    _STORE: "atomicStore(&{word}, bits);",
    # In one step, so that of two threads that write the same element, one wins whole.
    "merge_{}(at: i64, bits: u32, width: u32)": (
        "loop {{ let old = atomicLoad(&{word}); "
        "let merged = insertBits(old, bits, u32(at) % 4u * 8u, width); "
        "if (atomicCompareExchangeWeak(&{word}, old, merged).exchanged) {{ break; }} }}"
    ),
}


def _accessors(binding: Binding, chunks: range, chunk_bytes: int) -> Iterator[str]:
    array = "array<atomic<u32>>" if binding.is_atomic else "array<u32>"
    for chunk in chunks:
        yield f"@group(0) @binding({chunk}) var<storage, read_write> chunk{chunk}: {array};"
    for head, template in (_ATOMIC if binding.is_atomic else _PLAIN).items():
        yield f"fn {head.format(binding.argument)} {{"
        index = "u32(at) / 4u" if len(chunks) == 1 else f"u32(at) % {chunk_bytes}u / 4u"
        *earlier, last = (template.format(word=f"chunk{chunk}[{index}]") for chunk in chunks)
        for number, access in enumerate(earlier, 1):
            yield f"  if (at < {number * chunk_bytes}li) {{ {access} }} else"
        yield f"  {{ {last} }}" if earlier else f"  {last}"
        yield "}"
