"""OpenAI's chat completions and completions."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, cast

import msgspec
from msgspec import Meta

from tilework.llm import Completion, Prompt, TokenLogprobs, ToolCall
from tilework.llm.options import GenerationArguments
from tilework.server.driver import Update
from tilework.server.refusals import Refusal, server_event
from tilework.server.translation import (
    Count,
    Order,
    Probability,
    Stop,
    Stops,
    Strict,
    Translation,
    nucleus,
    parse,
    unsupported,
)

# JSON has no infinity, and this is what OpenAI reports for a token that is all but impossible.
_LEAST_LOGPROB = -9999.0
_NEUTRAL: dict[str, Sequence[object]] = {
    "best_of": [1],
    "function_call": ["none"],
    "functions": [[]],
    "modalities": [["text"]],
    "prompt_cache_retention": ["in_memory"],
    "reasoning_effort": ["none"],
    "service_tier": ["auto", "default"],
    "stop": [""],
    "store": [False],
    "suffix": [""],
    "verbosity": ["medium"],
}

_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Alternatives = Annotated[int, Meta(ge=0, le=20)]


class _StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class _Body(Strict, kw_only=True):
    model: str | None = None
    n: Count = 1
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    max_tokens: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Probability | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    seed: int | None = None
    stop: Stop | Stops | None = None
    # The engine's own.
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Probability | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    ignore_eos: bool | None = None
    # Labels, which change no answer.
    user: str | None = None
    metadata: dict[str, Any] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None


class _CalledFunction(Strict):
    name: str
    arguments: str
    # The client's helpers leave their own fields in the messages that they hand back.
    parsed_arguments: Any = None


class _Call(Strict):
    id: str
    function: _CalledFunction
    type: Literal["function"] = "function"
    index: int | None = None


class _Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    # Parts are checked once their type is known, so that an image is refused as an image.
    content: str | list[dict[str, Any]] | None = None
    name: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    parsed: Any = None
    annotations: tuple[()] | None = None
    refusal: str | None = None
    audio: None = None
    function_call: None = None


class _Function(Strict, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Strict):
    type: Literal["function"]
    function: _Function


class _Allowed(Strict):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _AllowedTools(Strict, tag="allowed_tools"):
    allowed_tools: _Allowed


class _NamedTool(Strict, tag="function"):
    function: _Function


class _Schema(Strict):
    schema: dict[str, Any] = msgspec.field(default_factory=dict)
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class _Format(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _ChatBody(_Body, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    response_format: _Format | None = None
    tools: tuple[_Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] | _NamedTool | _AllowedTools | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, bool | int | float | str | None] | None = None
    # Hints, which could change only the speed.
    prediction: dict[str, Any] | None = None
    prompt_cache_options: dict[str, Any] | None = None


class _TextBody(_Body, kw_only=True):
    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=0)] = 16
    logprobs: _Alternatives | None = None
    echo: bool = False


class _Completions(Translation):
    """What the two endpoints share: the settings, the envelope and the usage."""

    _kind: str
    _chunk_kind: str

    def _order(self, body: _Body, prompts: Sequence[Prompt], own: GenerationArguments) -> Order:
        self._has_usage = bool(body.stream_options.include_usage)
        self._has_logprobs = own.get("logprobs") is not None
        self._token_bytes = self._model.tokenizer.token_bytes if self._has_logprobs else []
        shared = GenerationArguments(
            temperature=body.temperature,
            top_k=body.top_k and max(body.top_k, 0),
            top_p=nucleus(body.top_p),
            min_p=body.min_p,
            repetition_penalty=body.repetition_penalty,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            logit_bias=body.logit_bias and {**self._model.defaults.logit_bias, **body.logit_bias},
            seed=body.seed,
            stop=body.stop,
            ignore_eos=body.ignore_eos,
        )
        return Order(prompts, shared | own, body.n, body.stream)

    @abstractmethod
    def _choice(self, index: int, completion: Completion) -> dict[str, Any]: ...

    def whole(self, completions: Sequence[Completion]) -> object:
        choices = [
            {"index": index, **self._choice(index, done), "finish_reason": done.finish_reason}
            for index, done in enumerate(completions)
        ]
        return self._envelope(self._kind, choices) | {"usage": self._usage(completions)}

    def closing(self, completions: Sequence[Completion]) -> Iterator[bytes]:
        if self._has_usage:
            usage = {"usage": self._usage(completions)}
            yield server_event(self._envelope(self._chunk_kind, []) | usage)
        yield b"data: [DONE]\n\n"

    def _chunk(self, update: Update, fields: dict[str, Any]) -> bytes:
        reason = update.completion and update.completion.finish_reason
        choice = {"index": update.choice, **fields, "finish_reason": reason}
        chunk = self._envelope(self._chunk_kind, [choice])
        return server_event(chunk | {"usage": None} if self._has_usage else chunk)

    def _envelope(self, kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        heading = {"id": self._id, "object": kind, "created": self._created, "model": self._name}
        return heading | {"choices": choices}

    def _usage(self, completions: Sequence[Completion]) -> dict[str, Any]:
        firsts = completions[:: self.order.count]
        prompt_tokens = sum(done.prompt_tokens for done in firsts)
        completion_tokens = sum(len(done.token_ids) for done in completions)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(done.cached_tokens for done in firsts)},
        }

    def _shown(self, logprobs: Sequence[TokenLogprobs] | None) -> list[TokenLogprobs]:
        """An end token is no part of the text."""
        hidden = () if self.order.arguments.get("ignore_eos") else self._model.end_tokens
        return [each for each in logprobs or () if each.token_id not in hidden]

    def _spelling(self, token: int) -> bytes:
        """A model may have more logits than its tokenizer has tokens."""
        return self._token_bytes[token] if token < len(self._token_bytes) else b""

    def _token_text(self, token: int) -> str:
        return self._spelling(token).decode(errors="backslashreplace")


class ChatCompletions(_Completions):
    _id_prefix, _kind, _chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _read(self, data: bytes) -> tuple[str | None, Order]:
        body = parse(data, _ChatBody, _NEUTRAL)
        if body.top_logprobs and not body.logprobs:
            raise unsupported("top_logprobs", "without `logprobs`", "Set that to true.")
        self._calls_sent = Counter[int]()
        tools, choice = _tools(body)
        own = GenerationArguments(
            max_tokens=body.max_completion_tokens or body.max_tokens or self._model.context,
            logprobs=body.top_logprobs if body.logprobs else None,
            schema=_schema(body.response_format),
            tools=msgspec.to_builtins(tools) or None,
            tool_choice=choice,
            parallel_tool_calls=body.parallel_tool_calls,
            template_variables=body.chat_template_kwargs,
        )
        messages = [_message(message, index) for index, message in enumerate(body.messages)]
        return body.model, self._order(body, [messages], own)

    def _choice(self, index: int, completion: Completion) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": completion.text, "refusal": None}
        if calls := [_call(call) for call in completion.tool_calls]:
            message |= {"content": completion.text or None, "tool_calls": calls}
        return {"message": message, "logprobs": self._logprobs(completion.logprobs)}

    def opening(self, completions: Sequence[Completion]) -> Iterator[bytes]:
        for choice in range(len(completions)):
            delta = {"role": "assistant", "content": ""}
            yield self._chunk(Update(choice, ""), {"delta": delta, "logprobs": None})

    def events(self, update: Update) -> Iterator[bytes]:
        delta: dict[str, Any] = {} if update.completion else {"content": update.piece}
        if isinstance(update.piece, ToolCall):
            number = self._calls_sent[update.choice]
            self._calls_sent[update.choice] += 1
            delta = {"tool_calls": [{"index": number, **_call(update.piece)}]}
        yield self._chunk(update, {"delta": delta, "logprobs": self._logprobs(update.logprobs)})

    def _logprobs(self, logprobs: Sequence[TokenLogprobs] | None) -> dict[str, Any] | None:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            return {
                "token": self._token_text(token),
                "logprob": max(logprob, _LEAST_LOGPROB),
                "bytes": list(self._spelling(token)),
            }

        if not self._has_logprobs:
            return None
        content = [
            entry(each.token_id, each.logprob)
            | {"top_logprobs": [entry(*pair) for pair in each.top.items()]}
            for each in self._shown(logprobs)
        ]
        return {"content": content, "refusal": None}


class TextCompletions(_Completions):
    _id_prefix, _kind, _chunk_kind = "cmpl-", "text_completion", "text_completion"

    def _read(self, data: bytes) -> tuple[str | None, Order]:
        body = parse(data, _TextBody, _NEUTRAL)
        is_one = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
        prompts = cast(list[str | list[int]], [body.prompt] if is_one else body.prompt)
        if body.echo and (body.logprobs is not None or set(map(type, prompts)) != {str}):
            raise unsupported("echo", "with `logprobs`, or for token ids")
        self._echoes = [str(prompt) if body.echo else "" for prompt in prompts]
        # For each choice, the characters in its tokens so far.
        self._lengths = Counter[int]()
        own = GenerationArguments(max_tokens=body.max_tokens, logprobs=body.logprobs)
        return body.model, self._order(body, prompts, own)

    def _choice(self, index: int, completion: Completion) -> dict[str, Any]:
        text = self._echoes[index // self.order.count] + completion.text
        return {"text": text, "logprobs": self._logprobs(index, completion.logprobs)}

    def opening(self, completions: Sequence[Completion]) -> Iterator[bytes]:
        for choice in range(len(completions)):
            if echo := self._echoes[choice // self.order.count]:
                yield from self.events(Update(choice, echo))

    def events(self, update: Update) -> Iterator[bytes]:
        logprobs = self._logprobs(update.choice, update.logprobs)
        yield self._chunk(update, {"text": update.piece, "logprobs": logprobs})

    def _logprobs(
        self, choice: int, logprobs: Sequence[TokenLogprobs] | None
    ) -> dict[str, Any] | None:
        if not self._has_logprobs:
            return None
        shown, offsets = self._shown(logprobs), []
        prompt = self.order.prompts[choice // self.order.count]
        for each in shown:
            offsets.append(self._lengths[choice] + (len(prompt) if isinstance(prompt, str) else 0))
            self._lengths[choice] += _characters_begun(self._spelling(each.token_id))
        tops = [each.top | {each.token_id: each.logprob} for each in shown]
        return {
            "tokens": [self._token_text(each.token_id) for each in shown],
            "token_logprobs": [max(each.logprob, _LEAST_LOGPROB) for each in shown],
            "top_logprobs": [
                {self._token_text(token): max(x, _LEAST_LOGPROB) for token, x in top.items()}
                for top in tops
            ],
            "text_offset": offsets,
        }


def _characters_begun(spelling: bytes) -> int:
    """In UTF-8, each byte after a character's first starts with the bits 10."""
    return sum(byte >> 6 != 0b10 for byte in spelling)


def _message(message: _Message, index: int) -> dict[str, Any]:
    """As a chat template reads it. Few of those know the developer role."""
    place = f"messages[{index}].content"
    content = message.refusal if message.content is None else message.content
    if isinstance(content, list):
        content = [
            {"type": "text", "text": x.get("refusal")} if x.get("type") == "refusal" else x
            for x in content
        ]
        for part in content:
            if (kind := part.get("type")) != "text":
                raise unsupported(place, f"with a part of type {kind!r}", "Send only text.")
    elif content is None and not message.tool_calls:
        raise Refusal(400, f"`{place}` is missing. Give the message's text.", param=place)
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.function.name, "arguments": call.function.arguments},
        }
        for call in message.tool_calls or ()
    ]
    extras = {"name": message.name, "tool_calls": calls, "tool_call_id": message.tool_call_id}
    role = "system" if message.role == "developer" else message.role
    given = {name: value for name, value in extras.items() if value}
    return {"role": role, "content": content, **given}


def _tools(body: _ChatBody) -> tuple[Sequence[_Tool], str | dict[str, str] | None]:
    """Those that the model is shown, and the engine's `tool_choice`."""
    choice = body.tool_choice
    if isinstance(choice, _NamedTool):
        return body.tools, {"name": choice.function.name}
    if not isinstance(choice, _AllowedTools):
        return body.tools, choice
    names = {tool.function.name for tool in choice.allowed_tools.tools}
    for name in names - {tool.function.name for tool in body.tools}:
        message = f"`tool_choice` allows {name[:100]!r}, which `tools` lacks. Add it there."
        raise Refusal(400, message, param="tool_choice")
    return [tool for tool in body.tools if tool.function.name in names], choice.allowed_tools.mode


def _schema(wanted: _Format | None) -> dict[str, Any] | None:
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return {"type": "object"}
    if wanted.json_schema is None:
        message = "`response_format` has no `json_schema`. Add one, or use the type json_object."
        raise Refusal(400, message, param="response_format")
    return wanted.json_schema.schema


def _call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": msgspec.json.encode(call.arguments).decode()}
    return {"id": call.id, "type": "function", "function": function}
