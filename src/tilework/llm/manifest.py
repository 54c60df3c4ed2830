"""All that running a model takes apart from its weights' values. It is cached on disk."""

import msgspec

from tilework.ir import Scalar, decode_hook, encode_hook, evaluate
from tilework.llm.step import STEP_INPUTS
from tilework.runtime import BufferSpec, Program


class Manifest(msgspec.Struct, frozen=True):
    """See `llm.step` for the order of the Program's buffers."""

    program: Program
    scalars: tuple[Scalar, ...]
    # The names of the model's parameters.
    weights: tuple[str, ...]
    # The small tables that the trace captured, such as RoPE's frequencies.
    constants: tuple[bytes, ...]
    # The most tokens that the model was made for.
    context: int

    @property
    def vocabulary(self) -> int:
        return evaluate(self.program.buffers[self.program.outputs[0]].shape[1], {})

    @property
    def page_bytes(self) -> dict[int, int]:
        """The size of one page in each buffer of the KV cache, by the buffer's position."""
        buffers = self.program.buffers
        return {i: evaluate(buffers[i].nbytes, {"pages": 1}) for i in self.program.outputs[2:]}

    @property
    def first_weight(self) -> int:
        """The position of the first weight. The other weights follow it, then the constants."""
        return len(STEP_INPUTS) + len(self.program.outputs[2:])

    @property
    def weight_specs(self) -> tuple[BufferSpec, ...]:
        return self.program.buffers[self.first_weight :][: len(self.weights)]

    @property
    def weight_bytes(self) -> int:
        return sum(evaluate(spec.nbytes, {}) for spec in self.weight_specs)

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self, enc_hook=encode_hook)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Manifest":
        return msgspec.msgpack.decode(data, type=cls, dec_hook=decode_hook)
