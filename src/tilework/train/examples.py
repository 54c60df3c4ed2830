"""From records to tokens, each marked with whether the model is to learn to write it."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilework.errors import ArgumentError, FormatError, NotFoundError, TileworkError
from tilework.formats.checkpoint import TOKENIZER, Checkpoint
from tilework.llm.chat import Message, as_text, read_chat_template
from tilework.llm.overlap import common_length
from tilework.llm.tokenizer import Tokenizer, check_unicode
from tilework.train.data import Data, Record, numbered_lines, parse_record

_MOST_FAULTS = 10
# Stands for a reply, to show what a template writes after one.
_PLACEHOLDER = "\ufdd1"


class Example(NamedTuple):
    """A sequence that the model sees from its start. No token predicts the first."""

    tokens: NDArray[np.int32]
    is_target: NDArray[np.bool_]

    @classmethod
    def of(cls, tokens: Any, first_target: int = 1) -> "Example":
        """A sequence whose tokens carry a loss from the position `first_target` on."""
        return cls(np.asarray(tokens, np.int32), np.arange(len(tokens)) >= max(first_target, 1))

    @property
    def inputs(self) -> int:
        """How many tokens the model reads: all but the last."""
        return len(self.tokens) - 1

    @property
    def targets(self) -> int:
        """How many tokens carry a loss."""
        return int(np.count_nonzero(self.is_target))


@dataclass
class Corpus:
    lines: list[list[Example]] = field(default_factory=list)
    # The tokens that end its replies.
    end_tokens: set[int] = field(default_factory=set)
    # The numbers of the lines that were too long, by what became of them.
    split: list[int] = field(default_factory=list)
    cut: list[int] = field(default_factory=list)
    left_out: list[int] = field(default_factory=list)

    def notes(self, max_length: int) -> Iterator[str]:
        fates = {
            "Texts are split into pieces": self.split,
            "Conversations lose their ends": self.cut,
            "Conversations are left out, since no reply starts in time,": self.left_out,
        }
        for fate, numbers in fates.items():
            if numbers:
                listed = ", ".join(map(str, numbers[:5])) + (", ..." if numbers[5:] else "")
                yield (
                    f"{fate} on {len(numbers):,} of the lines ({listed}), for being longer than "
                    f"the max_length of {max_length:,} tokens."
                )


class Encoder:
    def __init__(self, checkpoint: Checkpoint, vocabulary: int, now: datetime) -> None:
        """`now` is the time that a template sees, so that a run has the same tokens every day."""
        self._template = read_chat_template(checkpoint)
        self._tokenizer = Tokenizer(checkpoint, self._template)
        if checkpoint.text(TOKENIZER) is None:
            raise NotFoundError(f"The model in {checkpoint.folder} has no {TOKENIZER}. Add one.")
        self._ends, self._vocabulary, self._now = checkpoint.end_tokens(), vocabulary, now

    def read(self, data: Data, max_length: int) -> Corpus:
        corpus, faults = Corpus(), list[str]()
        place = f"{data}, line" if isinstance(data, str | os.PathLike) else "Record"
        for number, line in numbered_lines(data):
            try:
                record = parse_record(line)
                self._add(corpus, number, record, max_length)
            except TileworkError as error:
                faults.append(f"{place} {number}: {error}")
                if len(faults) == _MOST_FAULTS:
                    faults.append("Later lines were not checked.")
                    break
        if faults:
            raise FormatError("\n".join(faults))
        if corpus.left_out and not corpus.lines:
            raise ArgumentError(
                f"No reply starts within the first {max_length:,} tokens. Raise max_length."
            )
        if not corpus.lines:
            raise FormatError("The data is empty. Give at least one text or conversation.")
        return corpus

    def _add(self, corpus: Corpus, number: int, record: Record, max_length: int) -> None:
        examples = (
            self._conversation(record, max_length)
            if record.messages
            else [self._text(record.text or "")]
        )
        if (largest := max(int(x.tokens.max()) for x in examples)) >= self._vocabulary:
            raise FormatError(f"It has token {largest}, which the model lacks. Remove that text.")
        if record.messages:
            corpus.end_tokens |= {int(x.tokens[-1]) for x in examples} & self._tokenizer.special_ids
        if any(len(x.tokens) > max_length for x in examples):
            if record.messages:
                examples = [short for x in examples for short in _cut(x, max_length)]
                (corpus.cut if examples else corpus.left_out).append(number)
            else:
                examples = list(_split(examples[0], max_length))
                corpus.split.append(number)
        if examples:
            corpus.lines.append(examples)

    def _text(self, text: str) -> Example:
        """As `generate` reads a raw prompt, and then the end token."""
        check_unicode("The text", text)
        tokens = self._tokenizer.encode(text)
        if tokens[:1] == tokens[1:2] == self._tokenizer.encode("")[:1]:
            del tokens[:1]
        if self._ends and self._ends.isdisjoint(tokens[-1:]):
            # Of several, the end of a text has a lower id than the ends of turns that came later.
            tokens.append(min(self._ends))
        if len(tokens) < 2:
            raise FormatError("Its text has no token to predict. Lengthen it, or remove the line.")
        return Example.of(tokens)

    def _conversation(self, record: Record, max_length: int) -> list[Example]:
        """Each reply is learned after exactly the prompt that `generate` would give it.

        Replies share one example for as long as the template leaves earlier turns as they were.
        """
        if self._template is None:
            raise FormatError(
                "It has messages, but the model has no chat template. "
                'Write it as {"text": "..."}, or choose an instruction-tuned model.'
            )
        messages = [
            as_text({**x, "content": x.get("content") or ""}, number)
            for number, x in enumerate(record.messages or (), 1)
        ]
        variables = {"strftime_now": self._now.strftime, **(record.chat_template_kwargs or {})}
        if record.tools:
            variables["tools"] = record.tools
        render = partial(self._tokenizer.render, variables=variables)

        examples: list[Example] = []
        for turn, message in enumerate(messages):
            # Nothing prompts a greeting that opens the conversation.
            if turn == 0 or message["role"] != "assistant" or message.get("weight") == 0:
                continue
            example = self._reply(render, messages[:turn], message)
            start = example.is_target.argmax()
            if examples and _starts_with(example.tokens, examples[-1].tokens):
                earlier = examples.pop().is_target
                example.is_target[: len(earlier)] |= earlier
            examples.append(example)
            # Templates drop earlier reasoning at a user's turn, so no later prompt is shorter.
            if messages[turn - 1]["role"] == "user" and start >= max_length:
                break
        if not examples:
            raise FormatError(
                "It has no reply to learn. Add an assistant's message after a user's."
            )
        return examples

    def _reply(
        self, render: Callable[..., str], history: list[Message], message: Message
    ) -> Example:
        prompt, whole = render(history), render([*history, message], opens_reply=False)
        if not whole.startswith(prompt):
            # The template changes the prompt once it is answered. Only its closing is of use.
            closed = render([*history, {**message, "content": _PLACEHOLDER}], opens_reply=False)
            reply = self._tokenizer.escaped(message["content"])
            whole = prompt + reply + closed.partition(_PLACEHOLDER)[2]
        given, tokens = map(self._tokenizer.encode_chat, (prompt, whole))
        # The prompt's last characters may join the reply's first in one token.
        first = common_length(given, tokens)
        example = Example.of(tokens[: first + self._reply_length(tokens[first:])], first)
        if not example.targets:
            raise FormatError(
                f"The model's chat template writes nothing for message {len(history) + 1}. "
                "Give it a content."
            )
        return example

    def _reply_length(self, tokens: list[int]) -> int:
        """Up to an end token. A base model's template may close with another special one."""
        ends = [count for count, x in enumerate(tokens, 1) if x in self._ends]
        specials = [count for count, x in enumerate(tokens, 1) if x in self._tokenizer.special_ids]
        return (ends[:1] or specials[-1:] or [len(tokens)])[0]


def _starts_with(tokens: NDArray[np.int32], start: NDArray[np.int32]) -> bool:
    return np.array_equal(tokens[: len(start)], start)


def _cut(example: Example, length: int) -> Iterator[Example]:
    """Up to its last target within `length`, if it has one."""
    for last in np.flatnonzero(example.is_target[:length])[-1:]:
        yield Example(example.tokens[: last + 1], example.is_target[: last + 1])


def _split(example: Example, length: int) -> Iterator[Example]:
    """Pieces overlap by a token, so that every token is still a target."""
    for start in range(0, example.inputs, length - 1):
        yield Example.of(example.tokens[start : start + length])
