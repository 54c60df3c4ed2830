"""From one line of input to its line of output, which depends on no other line."""

import hashlib
import json
import math
import threading
from typing import Any, NamedTuple, cast

import msgspec

from tilework.errors import DeviceError, FormatError, OutOfMemoryError, TileworkError
from tilework.formats.json_lines import parse_line
from tilework.llm import Model, Prompt
from tilework.llm.options import GenerationArguments

# How many lines a model works on at once.
CONCURRENT_LINES = 32

_FORMS = (
    'Write each line as {"id": 1, "prompt": "..."}, or as '
    '{"id": 1, "messages": [{"role": "user", "content": "..."}]}.'
)
# The options that a line may set for itself.
_OWN_OPTIONS = GenerationArguments.__annotations__.keys() - {"cancel", "logprobs"}


class Answer(NamedTuple):
    # With its line break.
    line: bytes
    is_error: bool


class _Request(msgspec.Struct):
    prompt: str | list[int] | None = None
    messages: list[dict[str, Any]] | None = None
    logit_bias: dict[int, float] | None = None


class Answerer:
    """Calls from several threads share the model's batch."""

    def __init__(self, model: Model, options: GenerationArguments) -> None:
        self._model, self._options, self._closed = model, options, threading.Event()
        # A mistake in these is no fault of a line's.
        model.generate([0], **options | {"max_tokens": 0})

    def answer(self, number: int, line: str) -> Answer:
        id = None
        try:
            fields = _parse_object(line)
            id = _id_of(fields)
            prompt, options = self._request(id, fields)
            done = self._model.generate(prompt, **options)
        except (DeviceError, OutOfMemoryError):
            # These say nothing of the line, which a later run may well answer.
            raise
        # JSON can hold lone surrogates and deep lists anywhere, and a line that stopped one run
        # would stop every later one.
        except (TileworkError, UnicodeEncodeError, RecursionError) as error:
            reason = error if isinstance(error, TileworkError) else f"It cannot be read: {error}."
            message = f"Line {number}: {reason}" if id is None else str(reason)
            return Answer(_encode(id=id, error=message), True)
        result: dict[str, object] = {"text": done.text, "finish_reason": done.finish_reason}
        if done.tool_calls:
            # Without their ids, which are random.
            calls = [{"name": x.name, "arguments": x.arguments} for x in done.tool_calls]
            result["tool_calls"] = calls
        return Answer(_encode(id=id, **result), False)

    def close(self) -> None:
        """Calls return at once, with answers that must not be used."""
        self._closed.set()

    def _request(self, id: object, fields: dict[str, Any]) -> tuple[Prompt, GenerationArguments]:
        try:
            request = msgspec.convert(fields, _Request, str_keys=True)
        except msgspec.ValidationError as error:
            raise FormatError(f"{error}. {_FORMS}") from error
        prompt = request.messages or request.prompt
        if not prompt or (request.messages and request.prompt):
            raise FormatError(f"It needs a prompt or messages, and not both. {_FORMS}")
        given = fields | {"logit_bias": request.logit_bias}
        own = {name: given[name] for name in _OWN_OPTIONS if given.get(name) is not None}
        # Equal prompts under other ids are sampled apart, wherever they stand in the file.
        seed = hashlib.sha256(_encode(seed=self._options.get("seed") or 0, id=id)).digest()
        options = {**self._options, "seed": int.from_bytes(seed[:7]), "cancel": self._closed}
        return prompt, cast(GenerationArguments, options | own)


def _parse_object(line: str) -> dict[str, Any]:
    if not isinstance(fields := parse_line(line), dict):
        raise FormatError(f"It is not a JSON object. {_FORMS}")
    return fields


def _id_of(fields: dict[str, Any]) -> object:
    id = fields.get("id")
    if not (isinstance(id, str | int) or (isinstance(id, float) and math.isfinite(id))):
        raise FormatError(f"It has no id that is a string or a number. {_FORMS}")
    return id


def _encode(**fields: object) -> bytes:
    # ASCII, so that no reader finds a line break or another encoding in a model's text.
    return json.dumps(fields).encode() + b"\n"
