"""A loaded language model, as its user sees it."""

import operator
import reprlib
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, TypeAlias, Unpack

import numpy as np
from numpy.typing import NDArray

from tilework.errors import ArgumentError, IndexOutOfRangeError
from tilework.llm.chat import ChatTemplate, Message
from tilework.llm.engine import STEP_TOKENS, Engine
from tilework.llm.generation import Completion, Generation
from tilework.llm.manifest import Manifest
from tilework.llm.options import GenerationArguments, GenerationOptions, check_integer
from tilework.llm.pages import pages_for
from tilework.llm.tokenizer import Tokenizer
from tilework.runtime import Program

TokenIds: TypeAlias = Sequence[int] | NDArray[np.integer[Any]]
Prompt: TypeAlias = str | TokenIds | Sequence[Message]

# Past this many requests a step is compute-bound, and more would only take more memory.
_BATCH_REQUESTS = 32


class Model:
    """Made by `load`. It may be used from several threads, and after `fork`."""

    def __init__(
        self,
        manifest: Manifest,
        engine: Engine,
        tokenizer: Tokenizer,
        chat_template: ChatTemplate | None,
        end_tokens: Set[int],
        context: int,
    ) -> None:
        self._manifest = manifest
        self._engine = engine
        self.tokenizer = tokenizer
        self.chat_template = chat_template
        self.end_tokens = end_tokens
        # The most tokens that a prompt and its completion may have together.
        self.context = context

    @property
    def program(self) -> Program:
        """The one Program that runs every step, whatever its length."""
        return self._manifest.program

    @property
    def weight_bytes(self) -> int:
        return self._manifest.weight_bytes

    @property
    def kv_bytes(self) -> int:
        """The memory that the KV cache has grown to."""
        return self._engine.pages.nbytes

    def logits(
        self, token_ids: TokenIds, *, chunk_tokens: int = STEP_TOKENS
    ) -> NDArray[np.float32]:
        """The logits after each token, [tokens, vocabulary]. `chunk_tokens` changes no bit."""
        chunk_tokens = check_integer("chunk_tokens", chunk_tokens, 1)
        return self._engine.logits(self._checked(token_ids, room=0), chunk_tokens)

    def encode(self, prompt: Prompt) -> list[int]:
        """The token ids that `generate` starts from."""
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt)
        items: Sequence[Any] = prompt if isinstance(prompt, Sequence) else ()
        if not items or not all(isinstance(item, Mapping) for item in items):
            return _integers(prompt)
        if self.chat_template is None:
            raise ArgumentError("This model has no chat template. Pass the prompt as plain text.")
        # A template writes the start token itself, if the model wants one.
        return self.tokenizer.encode(self.chat_template.render(items), add_special_tokens=False)

    def generate(self, prompt: Prompt, **options: Unpack[GenerationArguments]) -> Completion:
        """Continue raw text or token ids, or answer chat messages. See `GenerationOptions`."""
        return self.generate_batch([prompt], **options)[0]

    def generate_batch(
        self, prompts: Iterable[Prompt], **options: Unpack[GenerationArguments]
    ) -> list[Completion]:
        """What `generate` gives for each prompt, with the weights read once for many."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise ArgumentError("generate_batch takes a list of prompts. For one, call generate.")
        settings = GenerationOptions.parse(options)
        generations = [self._start(prompt, settings) for prompt in prompts]
        for batch in _batches(generations, self._engine.pages.limit):
            for _ in self._run(batch):
                pass
        return [generation.completion() for generation in generations]

    def stream(
        self, prompt: Prompt, **options: Unpack[GenerationArguments]
    ) -> Generator[str, None, None]:
        """The text of `generate`, in pieces as it comes. The stream may be dropped at any time."""
        return self._run([self._start(prompt, GenerationOptions.parse(options))])

    def _start(self, prompt: Prompt, options: GenerationOptions) -> Generation:
        tokens = self._checked(self.encode(prompt), room=1)
        return Generation(
            tokens,
            self.tokenizer,
            options.sampling(),
            max_tokens=min(options.max_tokens, self.context - len(tokens)),
            end_tokens=frozenset() if options.ignore_eos else self.end_tokens,
            stops=options.stops(),
        )

    def _run(self, generations: Sequence[Generation]) -> Generator[str, None, None]:
        """Step the generations together until all have finished, and yield their text."""
        try:
            while running := [generation for generation in generations if not generation.finished]:
                start = time.perf_counter()
                tokens = self._engine.next_tokens([generation.request for generation in running])
                pieces = list(map(Generation.accept, running, tokens))
                for generation in running:
                    generation.record(time.perf_counter() - start)
                yield from filter(None, pieces)
        finally:
            for generation in generations:
                self._engine.pages.release(generation.request)

    def _checked(self, token_ids: TokenIds, *, room: int) -> list[int]:
        """The ids, if the model can run them and leave `room` in its context."""
        tokens = _integers(token_ids)
        if not tokens:
            raise ArgumentError("The prompt is empty. Give at least one token.")
        if len(tokens) + room > self.context:
            raise ArgumentError(
                f"The prompt has {len(tokens):,} tokens, but the context of {self.context:,} "
                f"takes at most {self.context - room:,}. {self._how_to_fit()}"
            )
        for index, token in enumerate(tokens):
            if not 0 <= token < self._manifest.vocabulary:
                raise IndexOutOfRangeError(
                    f"Token id {token}, at index {index}, is out of range. "
                    f"This model's ids run from 0 to {self._manifest.vocabulary - 1}."
                )
        return tokens

    def _how_to_fit(self) -> str:
        if self.context == self._manifest.context:
            return "Shorten it."
        return "Shorten it, or load the model with a larger context or kv_memory."


def _integers(values: Any) -> list[int]:
    try:
        if not isinstance(values, bytes | bytearray | Mapping | Set):
            return [operator.index(value) for value in values]
    except TypeError:
        pass
    raise ArgumentError(
        f"Cannot read token ids from {reprlib.repr(values)}. Pass a flat list of integers, "
        "or, to generate, a string or a list of chat messages."
    )


def _batches(generations: Iterable[Generation], page_limit: int) -> Iterator[list[Generation]]:
    """Groups that fit in the KV cache together, however long their completions turn out."""
    batch: list[Generation] = []
    for generation in generations:
        pages = sum(pages_for(member.longest) for member in (*batch, generation))
        if pages > page_limit or len(batch) == _BATCH_REQUESTS:
            yield batch
            batch = []
        batch.append(generation)
    yield batch
