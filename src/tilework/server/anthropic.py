"""Anthropic's messages."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from tilework.llm import Completion, ToolCall
from tilework.llm.options import GenerationArguments
from tilework.server.driver import Update
from tilework.server.refusals import server_event
from tilework.server.translation import (
    Order,
    Probability,
    Stops,
    Strict,
    Translation,
    nucleus,
    parse,
    unsupported,
)

_NEUTRAL: dict[str, Sequence[object]] = {
    "service_tier": ["auto", "standard_only"],
    "speed": ["standard"],
    "thinking": [{"type": "disabled"}],
}


class _Cacheable(Strict, kw_only=True):
    # Every prefix is cached, so this changes only how the usage is reported.
    cache_control: dict[str, Any] | None = None


class _Text(_Cacheable, tag="text"):
    text: str
    citations: tuple[()] | None = None
    # The client's helpers leave this in the blocks that they hand back.
    parsed_output: Any = None


class _Direct(Strict, tag="direct"):
    """The model itself, and not code that it wrote, as the caller of a tool."""


class _ToolUse(_Cacheable, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]
    caller: _Direct | None = None
    toolset_name: None = None


class _ToolResult(_Cacheable, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text] = ""
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None
    toolset_name: None = None


class _Message(Strict):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[_Text | _ToolUse | _ToolResult], Meta(min_length=1)]


class _Tool(_Cacheable):
    name: str
    input_schema: dict[str, Any]
    description: str | None = None
    strict: bool | None = None
    type: Literal["custom"] | None = None
    allowed_callers: list[Literal["direct"]] | None = None
    defer_loading: Literal[False] | None = None
    # A call is sent once it is whole, either way.
    eager_input_streaming: bool | None = None


class _ToolChoice(Strict):
    type: Literal["auto", "any", "none", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Format(Strict):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(Strict):
    format: _Format | None = None


class _Conversation(_Cacheable, kw_only=True):
    model: str | None = None
    messages: Annotated[list[_Message], Meta(min_length=1)]
    system: str | list[_Text] = ""
    tools: tuple[_Tool, ...] = ()
    tool_choice: _ToolChoice | None = None
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)


class _Body(_Conversation, kw_only=True):
    # 0 only puts the prompt in the cache.
    max_tokens: Annotated[int, Meta(ge=0)]
    stream: bool = False
    stop_sequences: Stops | None = None
    temperature: Probability | None = None
    top_k: Annotated[int, Meta(ge=0)] | None = None
    top_p: Probability | None = None
    metadata: dict[str, Any] | None = None
    # The engine's own.
    seed: int | None = None
    ignore_eos: bool | None = None


class Messages(Translation):
    _id_prefix = "msg_"

    def _read(self, data: bytes) -> tuple[str | None, Order]:
        body = parse(data, _Body, _NEUTRAL)
        self._max_tokens, self._reports_cache = body.max_tokens, _asks_for_caching(body)
        # In a stream: how many blocks have been closed, and whether one of text is open.
        self._blocks, self._is_in_text = 0, False
        arguments = _constraints(body) | GenerationArguments(
            # The engine runs a prompt only for the sake of a token.
            max_tokens=body.max_tokens or 1,
            stop=body.stop_sequences,
            temperature=body.temperature,
            top_k=body.top_k,
            top_p=nucleus(body.top_p),
            seed=body.seed,
            ignore_eos=body.ignore_eos,
        )
        return body.model, Order([_chat(body)], arguments, is_streamed=body.stream)

    def whole(self, completions: Sequence[Completion]) -> object:
        done = self._asked_for(completions)
        content = [_tool_use(call) for call in done.tool_calls]
        if done.text or (self._max_tokens and not content):
            content.insert(0, {"type": "text", "text": done.text})
        return self._message(content, done) | self._ending(done)

    def opening(self, completions: Sequence[Completion]) -> Iterator[bytes]:
        yield _event("message_start", message=self._message([], self._asked_for(completions)))

    def events(self, update: Update) -> Iterator[bytes]:
        if not self._max_tokens:
            return
        if isinstance(call := update.piece, ToolCall):
            yield from self._end_text()
            arguments = msgspec.json.encode(call.arguments).decode()
            yield self._block("start", content_block=_tool_use(call) | {"input": {}})
            yield self._block(
                "delta", delta={"type": "input_json_delta", "partial_json": arguments}
            )
            yield self._end_block()
        elif update.piece:
            yield from self._begin_text()
            yield self._block("delta", delta={"type": "text_delta", "text": update.piece})

    def closing(self, completions: Sequence[Completion]) -> Iterator[bytes]:
        done = self._asked_for(completions)
        if self._max_tokens and not self._blocks:
            yield from self._begin_text()
        yield from self._end_text()
        yield _event("message_delta", delta=self._ending(done), usage=self._usage(done))
        yield _event("message_stop")

    def _asked_for(self, completions: Sequence[Completion]) -> Completion:
        (done,) = completions
        nothing: dict[str, Any] = {
            "text": "",
            "tool_calls": [],
            "token_ids": [],
            "stop_string": None,
        }
        return done if self._max_tokens else replace(done, finish_reason="length", **nothing)

    def _begin_text(self) -> Iterator[bytes]:
        if not self._is_in_text:
            self._is_in_text = True
            yield self._block("start", content_block={"type": "text", "text": ""})

    def _end_text(self) -> Iterator[bytes]:
        if self._is_in_text:
            self._is_in_text = False
            yield self._end_block()

    def _end_block(self) -> bytes:
        event = self._block("stop")
        self._blocks += 1
        return event

    def _block(self, stage: str, **fields: object) -> bytes:
        return _event(f"content_block_{stage}", index=self._blocks, **fields)

    def _message(self, content: list[dict[str, Any]], done: Completion) -> dict[str, Any]:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._name,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(done),
        }

    def _ending(self, done: Completion) -> dict[str, Any]:
        match done.finish_reason:
            case "length" if len(done.token_ids) < self._max_tokens:
                reason = "model_context_window_exceeded"
            case "length":
                reason = "max_tokens"
            case "tool_calls":
                reason = "tool_use"
            case _:
                reason = "end_turn" if done.stop_string is None else "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": done.stop_string}

    def _usage(self, done: Completion) -> dict[str, int]:
        """Clients that do not ask for caching take `input_tokens` for the whole prompt."""
        cached = done.cached_tokens if self._reports_cache else 0
        return {
            "input_tokens": done.prompt_tokens - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": len(done.token_ids),
        }


class TokenCount(Messages):
    """An order for nothing, so it also counts a prompt that is too long for the context."""

    def _read(self, data: bytes) -> tuple[str | None, Order]:
        body = parse(data, _Conversation, _NEUTRAL)
        toolbox = self._model.defaults.updated(_constraints(body)).toolbox
        tools = None if toolbox is None else toolbox.described
        self._tokens = len(self._model.encode(_chat(body), tools=tools))
        return body.model, Order([], {})

    def whole(self, completions: Sequence[Completion]) -> object:
        return {"input_tokens": self._tokens}


def _chat(body: _Conversation) -> list[dict[str, Any]]:
    """The messages as a chat template reads them, which is in OpenAI's shape."""
    if body.messages[-1].role == "assistant":
        raise unsupported("messages", "with the assistant's last", "End with the user's message.")
    chat: list[dict[str, Any]] = []
    if system := _text(body.system):
        chat.append({"role": "system", "content": system})
    for role, blocks in _turns(body.messages):
        for result in (block for block in blocks if isinstance(block, _ToolResult)):
            # No template has a place for the flag.
            has_failed = result.is_error or result.status == "failed"
            content = ("Error: " if has_failed else "") + _text(result.content)
            chat.append({"role": "tool", "tool_call_id": result.tool_use_id, "content": content})
        texts = [block for block in blocks if isinstance(block, _Text)]
        message = {"role": role, "content": _text(texts)}
        if calls := [_tool_call(block) for block in blocks if isinstance(block, _ToolUse)]:
            chat.append(message | {"tool_calls": calls})
        elif texts:
            chat.append(message)
    return chat


def _turns(messages: Sequence[_Message]) -> list[tuple[str, list[_Cacheable]]]:
    """Neighbours of one role make one turn."""
    turns: list[tuple[str, list[_Cacheable]]] = []
    for message in messages:
        if not turns or turns[-1][0] != message.role:
            turns.append((message.role, []))
        content = message.content
        turns[-1][1].extend([_Text(content)] if isinstance(content, str) else content)
    return turns


def _text(content: str | Sequence[_Text]) -> str:
    return content if isinstance(content, str) else "\n".join(block.text for block in content)


def _tool_call(block: _ToolUse) -> dict[str, Any]:
    function = {"name": block.name, "arguments": block.input}
    return {"id": block.id, "type": "function", "function": function}


def _constraints(body: _Conversation) -> GenerationArguments:
    wanted, choice = body.output_config.format, body.tool_choice
    arguments = GenerationArguments(
        schema=None if wanted is None else wanted.schema, tools=list(map(_tool, body.tools)) or None
    )
    if choice is not None:
        special: dict[str, Any] = {"any": "required", "tool": {"name": choice.name}}
        arguments["tool_choice"] = special.get(choice.type, choice.type)
        arguments["parallel_tool_calls"] = not choice.disable_parallel_tool_use
    return arguments


def _tool(tool: _Tool) -> dict[str, Any]:
    fields = {"description": tool.description, "parameters": tool.input_schema}
    fields_given = {name: value for name, value in fields.items() if value is not None}
    return {"name": tool.name, **fields_given} | ({"strict": True} if tool.strict else {})


def _asks_for_caching(body: _Body) -> bool:
    system = [] if isinstance(body.system, str) else body.system
    blocks = [block for _, blocks in _turns(body.messages) for block in blocks]
    return any(part.cache_control for part in (body, *body.tools, *system, *blocks))


def _tool_use(call: ToolCall) -> dict[str, Any]:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}


def _event(name: str, **fields: object) -> bytes:
    return server_event({"type": name, **fields}, name)
