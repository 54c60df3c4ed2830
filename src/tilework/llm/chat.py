"""Chat messages to prompt text, by the checkpoint's own template."""

import functools
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import msgspec

from tilework.errors import ArgumentError, FormatError, TileworkError
from tilework.formats.checkpoint import CHAT_TEMPLATE, SPECIAL_TOKENS, TOKENIZER_CONFIG, Checkpoint
from tilework.llm.sandbox import Sandbox, Template, spend

Message = Mapping[str, Any]

_LONGEST_SOURCE = 250_000


class _Token(msgspec.Struct):
    content: str


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _SpecialTokens(msgspec.Struct):
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None
    unk_token: str | _Token | None = None
    sep_token: str | _Token | None = None
    pad_token: str | _Token | None = None
    cls_token: str | _Token | None = None
    mask_token: str | _Token | None = None


class _TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str


class _TokenizerConfig(msgspec.Struct):
    chat_template: str | list[_NamedTemplate] | None = None


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: Mapping[str, str]

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any] | None = None,
        *,
        opens_reply: bool = True,
    ) -> str:
        """The conversation so far, and the opening of the assistant's reply.

        `variables` are the template's own, such as `enable_thinking` or `tools`.
        """
        messages = [as_text(message, index) for index, message in enumerate(messages)]
        template = _compile(self.source)
        given = {"tools": None, "documents": None, **self.special_tokens, **(variables or {})}
        given |= {"messages": messages, "add_generation_prompt": opens_reply}
        try:
            text = template.render(given)
        except FormatError:
            raise
        except Exception as error:  # A template is a program, and may fail in any way.
            raise ArgumentError(
                f"The model's chat template refused the messages: {error}. "
                "Change them, or pass the prompt as plain text."
            ) from error
        if not text:
            raise FormatError(
                "The model's chat template made no text of the messages. "
                "Correct it, or pass the prompt as plain text."
            )
        return text

    @functools.cached_property
    def literals(self) -> set[str]:
        """The strings in its code, which are all that it can look for in a message."""
        return {x for x in _compile(self.source).constants if isinstance(x, str) and x}

    def sample(self) -> str:
        """What it writes around the turns of a plain conversation, if it takes one."""
        turns = [{"role": role, "content": "x"} for role in ("user", "assistant", "user")]
        try:
            return self.render(turns, opens_reply=False)
        except TileworkError:
            return ""


def as_text(message: Message, index: int) -> Message:
    """Most templates would print a list of parts as Python writes it."""
    content = message.get("content")
    if isinstance(content, list):
        with suppress(msgspec.ValidationError, UnicodeEncodeError):
            content = "".join(part.text for part in msgspec.convert(content, list[_TextPart]))
    if not (isinstance(message.get("role"), str) and isinstance(content, str)):
        raise ArgumentError(
            f"Message {index} needs a role and a content that are text, as in "
            '{"role": "user", "content": "Hello"}.'
        )
    return {**message, "content": content}


def read_chat_template(checkpoint: Checkpoint) -> ChatTemplate | None:
    source = _read_source(checkpoint)
    if source is None:
        return None
    special_tokens = {
        name: token if isinstance(token, str) else token.content
        for file in (SPECIAL_TOKENS, TOKENIZER_CONFIG)
        if (tokens := checkpoint.json(file, _SpecialTokens))
        for name, token in msgspec.structs.asdict(tokens).items()
        if token is not None
    }
    return ChatTemplate(source, special_tokens)


def _read_source(checkpoint: Checkpoint) -> str | None:
    if (text := checkpoint.text(CHAT_TEMPLATE)) is not None:
        return text
    config = checkpoint.json(TOKENIZER_CONFIG, _TokenizerConfig) or _TokenizerConfig()
    source = config.chat_template
    if isinstance(source, list):
        return next((entry.template for entry in source if entry.name == "default"), None)
    return source


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and does nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML. Each line is counted, as deep values multiply an indent."""
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return "".join(map(spend, encoder.iterencode(value))) if indent else encoder.encode(value)


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> Template:
    """Compile in the dialect that transformers defines. A template is a stranger's code."""
    sandbox = Sandbox(
        filters={"tojson": _to_json},
        functions={
            "raise_exception": _raise_exception,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        },
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[_GenerationTag, jinja2.ext.loopcontrols],
    )
    try:
        if len(source) > _LONGEST_SOURCE:
            raise ValueError(f"It is longer than {_LONGEST_SOURCE:,} characters.")
        return Template(sandbox, source)
    # Python's own compiler refuses blocks that are nested too deeply, and a stray `break`.
    except (
        jinja2.TemplateSyntaxError,
        SyntaxError,
        RecursionError,
        MemoryError,
        ValueError,
    ) as error:
        place = f" at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        reason = getattr(error, "message", None) or getattr(error, "msg", None) or error
        raise FormatError(
            f"The model's chat template is wrong{place}: {str(reason).rstrip('.')}. "
            "Correct it, or pass the prompt as plain text."
        ) from error
