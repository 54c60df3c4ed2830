"""A loaded language model, as its user sees it."""

import functools
import itertools
import operator
import reprlib
from collections.abc import Iterable, Mapping, Sequence, Set
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeAlias, Unpack

import numpy as np
from numpy.typing import NDArray

from tilework.errors import ArgumentError, IndexOutOfRangeError
from tilework.llm.calls import CallParser
from tilework.llm.chat import ChatTemplate, Message
from tilework.llm.conversation import Chat
from tilework.llm.engine import Engine
from tilework.llm.generation import Completion, Generation, Stream
from tilework.llm.options import GenerationArguments, GenerationOptions, check_integer
from tilework.llm.request import Inbox, Request
from tilework.llm.runner import STEP_TOKENS, Network
from tilework.llm.scheduler import BATCH_REQUESTS
from tilework.llm.tokenizer import Tokenizer
from tilework.runtime import Program

if TYPE_CHECKING:
    from tilework.llm.constraint import Constraint, Constraints

TokenIds: TypeAlias = Sequence[int] | NDArray[np.integer[Any]]
Prompt: TypeAlias = str | TokenIds | Sequence[Message]

# One call leaves half of the batch to other callers.
_CALL_REQUESTS = BATCH_REQUESTS // 2


class PromptTooLongError(ArgumentError):
    """A prompt does not fit in the model's context."""


class Model:
    """Made by `load`. It may be used from several threads, and after `fork`."""

    def __init__(
        self,
        network: Network,
        engine: Engine,
        tokenizer: Tokenizer,
        chat_template: ChatTemplate | None,
        end_tokens: Set[int],
        defaults: GenerationOptions,
        context: int,
    ) -> None:
        self.network = network
        self._manifest = network.manifest
        self.engine = engine
        self.tokenizer = tokenizer
        self.chat_template = chat_template
        self._chat = None if chat_template is None else Chat(chat_template, tokenizer)
        self.end_tokens = end_tokens
        # What the checkpoint asks for, where a call does not say.
        self.defaults = defaults
        # The most tokens that a prompt and its completion may have together.
        self.context = context

    @property
    def program(self) -> Program:
        """The one Program that runs every step, whatever its length."""
        return self._manifest.program

    @property
    def weight_bytes(self) -> int:
        """The size of the packed weights."""
        return self._manifest.weight_bytes

    @property
    def kv_bytes(self) -> int:
        """The memory that the KV cache has grown to."""
        return self.engine.kv_bytes

    def logits(
        self, token_ids: TokenIds, *, chunk_tokens: int = STEP_TOKENS
    ) -> NDArray[np.float32]:
        """The logits after each token, [tokens, vocabulary]. `chunk_tokens` changes no bit."""
        chunk_tokens = check_integer("chunk_tokens", chunk_tokens, 1)
        tokens = self._checked(token_ids, room=0)
        logits = np.empty((len(tokens), self._manifest.vocabulary), np.float32)
        request = Request(tokens, len(tokens) + 1, logits=logits, chunk_tokens=chunk_tokens)
        try:
            self.engine.submit(request)
            self.engine.wait(request.inbox)
        finally:
            request.close()
        if request.error is not None:
            raise request.error
        # The engine lets go of the request only at its next step.
        request.logits = np.empty(0, np.float32)
        return logits

    def encode(
        self,
        prompt: Prompt,
        template_variables: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> list[int]:
        """The token ids that `generate` starts from."""
        options = self.defaults.updated({"template_variables": template_variables, "tools": tools})
        return self._encode(prompt, options)

    def _encode(self, prompt: Prompt, options: GenerationOptions) -> list[int]:
        items: Sequence[Any] = prompt if isinstance(prompt, Sequence) else ()
        if not items or not all(isinstance(item, Mapping) for item in items):
            if options.toolbox is not None:
                raise ArgumentError("Tools need a chat. Pass the prompt as a list of messages.")
            return self.tokenizer.encode(prompt) if isinstance(prompt, str) else _integers(prompt)
        if self._chat is None:
            raise ArgumentError("This model has no chat template. Pass the prompt as plain text.")
        tools = () if options.toolbox is None else options.toolbox.described
        return self._chat.encode(items, options.template_variables, tools)

    def generate(self, prompt: Prompt, **options: Unpack[GenerationArguments]) -> Completion:
        """Continue raw text or token ids, or answer chat messages. See `GenerationOptions`."""
        return self.generate_batch([prompt], **options)[0]

    def generate_batch(
        self, prompts: Iterable[Prompt], **options: Unpack[GenerationArguments]
    ) -> list[Completion]:
        """What `generate` gives for each prompt, with the weights read once for many."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise ArgumentError("generate_batch takes a list of prompts. For one, call generate.")
        settings, inbox = self._options(options), SimpleQueue[Request | None]()
        generations = [self._start(prompt, settings, inbox) for prompt in prompts]
        waiting, running = iter(generations), dict[Request, Generation]()
        try:
            while True:
                for generation in itertools.islice(waiting, _CALL_REQUESTS - len(running)):
                    running[generation.request] = generation
                    self.engine.submit(generation.request)
                if not running:
                    return [generation.completion() for generation in generations]
                if (request := self.engine.wait(inbox)) in running:
                    for _ in running[request].read():
                        pass
                    if running[request].finish_reason is not None:
                        del running[request]
        finally:
            for request in running:
                request.close()

    def stream(self, prompt: Prompt, **options: Unpack[GenerationArguments]) -> Stream:
        """The text of `generate`, in pieces as it comes. The stream may be dropped at any time."""
        generation = self.start(prompt, SimpleQueue(), **options)
        generation.request.is_followed = True
        return Stream(self.engine, generation)

    def start(
        self, prompt: Prompt, inbox: Inbox, **options: Unpack[GenerationArguments]
    ) -> Generation:
        """A checked and tokenized request, for a caller that submits it to `engine` itself."""
        return self._start(prompt, self._options(options), inbox)

    def _options(self, arguments: GenerationArguments) -> GenerationOptions:
        options = self.defaults.updated(arguments)
        for token in options.logit_bias:
            self._check_token(token, "in logit_bias")
        return options

    def _start(self, prompt: Prompt, options: GenerationOptions, inbox: Inbox) -> Generation:
        tokens = self._checked(self._encode(prompt, options), room=1)
        stops, chat, calls = options.stops(), self._chat, None
        if chat and options.toolbox:
            calls = CallParser(chat.call_format, chat.narrowed(options.toolbox))
        request = Request(
            tokens,
            min(len(tokens) + options.max_tokens, self.context),
            options.sampling(),
            frozenset() if options.ignore_eos else self.end_tokens,
            self._constraint(options),
            inbox=inbox,
            is_followed=bool(stops or calls),
            cancel=options.cancel,
        )
        return Generation(request, self.tokenizer, stops, calls)

    def _constraint(self, options: GenerationOptions) -> "Constraint | None":
        """Its grammar compiles here, in the caller's thread, where it holds up no step."""
        if not options.is_constrained:
            return None
        if options.toolbox is None or self._chat is None:
            return self._constraints.for_reply(options.schema or {})
        toolbox = self._chat.narrowed(options.toolbox)
        return self._constraints.for_calls(toolbox, self._chat.call_format, options.schema)

    @functools.cached_property
    def _constraints(self) -> "Constraints":
        from tilework.llm.constraint import Constraints

        return Constraints(self.tokenizer, self.end_tokens)

    def _checked(self, token_ids: TokenIds, *, room: int) -> list[int]:
        """The ids, if the model can run them and leave `room` in its context."""
        tokens = _integers(token_ids)
        if not tokens:
            raise ArgumentError("The prompt is empty. Give at least one token.")
        if len(tokens) + room > self.context:
            raise PromptTooLongError(
                f"The prompt has {len(tokens):,} tokens, but the context of {self.context:,} "
                f"takes at most {self.context - room:,}. {self._how_to_fit()}"
            )
        for token in (min(tokens), max(tokens)):
            self._check_token(token, f"at index {tokens.index(token)}")
        return tokens

    def _check_token(self, token: int, place: str) -> None:
        if not 0 <= token < self._manifest.vocabulary:
            raise IndexOutOfRangeError(
                f"Token id {token}, {place}, is out of range. "
                f"This model's ids run from 0 to {self._manifest.vocabulary - 1}."
            )

    def _how_to_fit(self) -> str:
        if self.context == self._manifest.context:
            return "Shorten it, or, if the model can extend its context, load it with a larger one."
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
