"""Tools, their calls and their results, in the terms that a model's chat template knows.

Templates do not declare what they support, so each is tried on a sample. One that ignores tools is
given them as plain turns, with calls in the Hermes format.
"""

import functools
import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilework.errors import ArgumentError, TileworkError
from tilework.llm.chat import ChatTemplate, Message, as_text
from tilework.llm.tokenizer import Tokenizer
from tilework.llm.tools import (
    CALL_FORMATS,
    HERMES,
    MISTRAL,
    CallFormat,
    Toolbox,
    ToolCall,
    read_call,
)

_ROLES = "system", "user", "assistant", "tool"
_INSTRUCTIONS = """\
You can call these functions:
<tools>
{tools}
</tools>

When one of them would help, answer with its name and its arguments in this form:
{example}
Each result comes back between <tool_response> and </tool_response>."""


class Chat:
    """A model's way of writing a conversation."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template, self._tokenizer = template, tokenizer

    @property
    def call_format(self) -> CallFormat:
        return self._own_format or HERMES

    def narrowed(self, toolbox: Toolbox) -> Toolbox:
        """With one call, if the format has room for no more, or the model has to be made to call.

        One that never learned to call does not know when to stop, either.
        """
        is_untrained = toolbox.is_forced and self._own_format is None
        is_single = is_untrained or not self.call_format.opener
        return replace(toolbox, is_parallel=False) if is_single else toolbox

    def encode(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> list[int]:
        """The tokens up to the reply. Only the template's own text can make special ones."""
        for name in variables.keys() & {"messages", "add_generation_prompt"}:
            raise ArgumentError(f"The template variable {name} cannot be set. Leave it out.")
        turns = [_checked(message, index) for index, message in enumerate(messages)]
        if tools or any("tool_calls" in turn or turn["role"] == "tool" for turn in turns):
            if self._own_format is None:
                turns = self._instructed(list(_as_plain_turns(turns)), tools)
            else:
                turns = [each for turn in turns for each in _as_own(turn, self._own_format)]
                variables = {**variables, "tools": tools} if tools else variables
        try:
            text = self._tokenizer.render(turns, variables)
        except RecursionError as error:
            raise ArgumentError("The messages are nested too deeply. Flatten them.") from error
        return self._tokenizer.encode_chat(text)

    def _instructed(self, turns: list[Message], tools: Sequence[Any]) -> list[Message]:
        if not tools:
            return turns
        text = _INSTRUCTIONS.format(
            tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
            example=HERMES.write("function name", {"argument name": "value"}),
        )
        first, *rest = turns
        if first["role"] == "system":
            return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest]
        if self._takes_system:
            return [{"role": "system", "content": text}, *turns]
        return [{**first, "content": f"{text}\n\n{first['content']}"}, *rest]

    @functools.cached_property
    def _takes_system(self) -> bool:
        return "Rule" in self._sample([_turn("system", "Rule"), _turn("user", "Question")])

    @functools.cached_property
    def _own_format(self) -> CallFormat | None:
        """That in which the template writes calls, if it also shows tools and results."""
        call = ToolCall("123456789", "sample", {"x": 1})
        parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": ""}}}
        function = {"name": call.name, "description": "Purpose", "parameters": parameters}
        turns = [
            _turn("user", "Question"),
            _turn("assistant", "", tool_calls=[_wrapped(call)]),
            _turn("tool", "Outcome", tool_call_id=call.id),
        ]
        text = self._sample(turns, tools=[{"type": "function", "function": function}])
        if "Purpose" not in text or "Outcome" not in text:
            return None
        for format in CALL_FORMATS:
            # An id may follow the arguments.
            if _squeezed(format.write(call.name, call.arguments)).partition("}")[0] in text:
                return format
        return None

    def _sample(self, turns: Sequence[Message], **variables: Any) -> str:
        try:
            return _squeezed(self._template.render(turns, variables))
        except TileworkError:
            return ""


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _turn(role: str, content: str, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


def _wrapped(call: ToolCall) -> Mapping[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _checked(message: Message, index: int) -> Message:
    """With text for a content, and `tool_calls` only if it has some, as templates test the key."""
    turn, role = dict(message), str(message.get("role"))
    # Some templates have roles of their own, but most would drop or garble a misspelled turn.
    if (plain := role.strip(" .").lower()) != role and plain in _ROLES:
        raise ArgumentError(f"Message {index} has the role {role!r}. Write it as {plain!r}.")
    if calls := turn.pop("tool_calls", None):
        if not isinstance(calls, list | tuple) or turn.get("role") != "assistant":
            raise ArgumentError(
                f"Message {index} has tool_calls. Give them as a list, in an assistant's message."
            )
        turn["tool_calls"] = [read_call(call, index) for call in calls]
        turn["content"] = turn.get("content") or ""
    return as_text(turn, index)


def _as_own(turn: Message, format: CallFormat) -> Iterator[Message]:
    def identifier(given: object) -> Any:
        # Mistral's templates refuse any but nine letters and digits.
        is_fit = format != MISTRAL or (len(str(given)) == 9 and str(given).isalnum())
        return given if is_fit else hashlib.sha256(ascii(given).encode()).hexdigest()[:9]

    if turn["role"] == "tool":
        yield {**turn, "tool_call_id": identifier(turn.get("tool_call_id") or "")}
    elif calls := [{**_wrapped(x), "id": identifier(x.id)} for x in turn.get("tool_calls", ())]:
        # A format without an opener has room for one call in a turn.
        for group in [calls] if format.opener else [[call] for call in calls]:
            yield {**turn, "tool_calls": group}
    else:
        yield turn


def _as_plain_turns(turns: Sequence[Message]) -> Iterator[Message]:
    """Results join each other and the user's next words, as many templates make roles alternate."""
    for is_user, group in itertools.groupby(turns, lambda turn: turn["role"] in ("user", "tool")):
        run = list(group)
        if is_user and any(turn["role"] == "tool" for turn in run):
            yield _turn("user", "\n".join(map(_plain_text, run)))
        else:
            for turn in run:
                fields = {key: value for key, value in turn.items() if key != "tool_calls"}
                yield fields | {"content": _plain_text(turn)}


def _plain_text(turn: Message) -> str:
    if turn["role"] == "tool":
        return f"<tool_response>\n{turn['content']}\n</tool_response>"
    calls = [HERMES.write(call.name, call.arguments) for call in turn.get("tool_calls", ())]
    return "\n".join(filter(None, [turn["content"], *calls]))
