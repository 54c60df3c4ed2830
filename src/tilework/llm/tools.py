"""The tools that a model may call, and the ways in which models write their calls."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from tilework.errors import ArgumentError


class ToolCall(msgspec.Struct, frozen=True):
    """A call that the model asks for. The tool's answer names its `id`."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CallFormat:
    """A call is a JSON object with a name and arguments, between an opener and a closer."""

    # Without one, a call can only begin the reply, and is all of it.
    opener: str = ""
    closer: str = ""
    # What stands between those and the JSON.
    padding: str = ""
    # Whether one opener is followed by a list of all the calls.
    is_list: bool = False
    arguments_key: str = "arguments"

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        call = {"name": name, self.arguments_key: arguments}
        text = json.dumps([call] if self.is_list else call, ensure_ascii=False)
        return self.padding.join([self.opener, text, self.closer])


HERMES = CallFormat("<tool_call>", "</tool_call>", padding="\n")
MISTRAL = CallFormat("[TOOL_CALLS]", is_list=True)
LLAMA = CallFormat(arguments_key="parameters")
CALL_FORMATS = HERMES, MISTRAL, LLAMA


class Tool(msgspec.Struct, frozen=True):
    name: Annotated[str, msgspec.Meta(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    # Whether its arguments are held to `parameters` even if the model is free not to call it.
    strict: bool | None = None


@dataclass(frozen=True)
class Toolbox:
    """What one reply may call."""

    # All the tools, as a chat template takes them.
    described: Sequence[Mapping[str, Any]]
    # Those that `tool_choice` leaves.
    callable: Sequence[Tool]
    is_forced: bool
    is_parallel: bool

    @property
    def is_constrained(self) -> bool:
        return self.is_forced or any(tool.strict for tool in self.callable)


def read_tools(tools: Any, choice: Any, is_parallel: bool) -> Toolbox | None:
    """`None` if the reply may call nothing."""
    if isinstance(tools, str) or not isinstance(tools, Sequence):
        raise ArgumentError(f"tools is {reprlib.repr(tools)}. Pass a list of them.")
    functions = [_function(tool) for tool in plain_json("tools", list(tools))]
    by_name: dict[str, Tool] = {}
    for index, function in enumerate(functions):
        try:
            tool = msgspec.convert(function, Tool)
        except msgspec.ValidationError as error:
            raise ArgumentError(
                f"Tool {index} is not a function: {error}. Write it as "
                '{"name": "...", "description": "...", "parameters": {"type": "object", ...}}.'
            ) from error
        if by_name.setdefault(tool.name, tool) is not tool:
            raise ArgumentError(f"Two tools are named {tool.name!r}. Rename one.")
        if (tool.parameters or {}).get("type", "object") != "object":
            raise ArgumentError(f'The parameters of {tool.name!r} need the type "object".')

    if choice == "none" or (choice == "auto" and not by_name):
        return None
    described = [{"type": "function", "function": function} for function in functions]
    if choice in ("auto", "required") and by_name:
        return Toolbox(described, list(by_name.values()), choice == "required", is_parallel)
    name = _function(choice).get("name") if isinstance(choice, Mapping) else choice
    if not (isinstance(name, str) and name in by_name):
        remedy = "Use auto, none, required or a tool's name" if by_name else "Pass tools as well"
        raise ArgumentError(f"tool_choice is {reprlib.repr(choice)}. {remedy}.")
    return Toolbox(described, [by_name[name]], is_forced=True, is_parallel=False)


def _function(value: Any) -> Any:
    """OpenAI's API wraps each tool and each call."""
    inner = value.get("function") if isinstance(value, Mapping) else None
    return inner if isinstance(inner, Mapping) else value


def read_call(call: Any, index: int) -> ToolCall:
    """An earlier call in message `index`, as `generate` or OpenAI's API gave it."""
    call = plain_json(f"A tool call in message {index}", call)
    try:
        fields = {**call, **_function(call)}
        arguments = fields.get("arguments") or {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        return msgspec.convert(
            fields | {"id": fields.get("id") or "", "arguments": arguments}, ToolCall
        )
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(
            f"A tool call in message {index} is wrong: {error}. "
            "Give it a name, and arguments that are a JSON object."
        ) from error


def plain_json(name: str, value: Any) -> Any:
    """A copy that is made of JSON's own types."""

    def convert(item: Any) -> Any:
        return dict(item) if isinstance(item, Mapping) else msgspec.to_builtins(item)

    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=convert)
        return json.loads(text.encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"{name} is not JSON: {error}. Correct it.") from error
