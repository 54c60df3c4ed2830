"""What the APIs share: a body becomes an order for the engine, and its updates become an answer."""

import codecs
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec

from tilework.llm import Completion, Model, Prompt
from tilework.llm.options import GenerationArguments
from tilework.server.driver import Update
from tilework.server.refusals import Refusal

# Each stop string is looked for after each token, on the thread that runs everyone's steps.
Stop = Annotated[str, msgspec.Meta(min_length=1, max_length=1000)]
Stops = Annotated[list[Stop], msgspec.Meta(max_length=64)]
Probability = Annotated[float, msgspec.Meta(ge=0, le=1)]
Count = Annotated[int, msgspec.Meta(ge=1)]


class Strict(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """A part of a body. A field that it does not list is refused."""


Body = TypeVar("Body", bound=Strict)


def parse(data: bytes, kind: type[Body], neutral: Mapping[str, Sequence[object]]) -> Body:
    """`neutral` has the settings that are not supported, each with values that ask for nothing."""
    try:
        fields = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Refusal(400, f"The body must be a JSON object: {error}.") from None
    given = {
        name: value
        for name, value in fields.items()
        if value is not None and value not in neutral.get(name, ())
    }
    for name in given:
        if name not in kind.__struct_fields__:
            raise unsupported(name[:100])
    try:
        return msgspec.convert(given, kind, str_keys=True)
    except msgspec.ValidationError as error:
        found = re.search(r"`\$\.([^`]*)`$|required field `([^`]*)`$", str(error))
        param = found and (found[1] or found[2])
        raise Refusal(400, f"Invalid or unsupported value. {error}.", param=param) from None


def unsupported(param: str, detail: str = "", remedy: str = "Leave it out.") -> Refusal:
    message = f"`{param}` is not supported{detail and ' '}{detail}. {remedy}"
    return Refusal(400, message, param=param, code="unsupported_parameter")


def check_model(asked: str | None, names: Sequence[str]) -> str:
    """The name to answer under."""
    if asked is not None and asked not in names:
        message = f"This endpoint has no model {asked[:200]!r}. Use {' or '.join(names)}."
        raise Refusal(404, message, param="model", code="model_not_found")
    return asked or names[0]


def nucleus(top_p: float | None) -> float | None:
    """Both APIs take 0 to mean the likeliest token alone."""
    return top_p if top_p is None else max(top_p, 1e-9)


@dataclass(frozen=True)
class Order:
    """`count` choices for each prompt. The choices of the first prompt are numbered first."""

    prompts: Sequence[Prompt]
    arguments: GenerationArguments
    count: int = 1
    is_streamed: bool = False


class Translation(ABC):
    """One request in one API. It is made off the event loop, and may take its time then."""

    order: Order
    _id_prefix: str

    def __init__(self, data: bytes, model: Model, names: Sequence[str]) -> None:
        self._model = model
        self._id, self._created = self._id_prefix + secrets.token_hex(12), int(time.time())
        asked, self.order = self._read(data)
        self._name = check_model(asked, names)

    @abstractmethod
    def _read(self, data: bytes) -> tuple[str | None, Order]:
        """The model that the body names, and what it asks of it."""

    @abstractmethod
    def whole(self, completions: Sequence[Completion]) -> object:
        """The answer, if it is not streamed."""

    @abstractmethod
    def opening(self, completions: Sequence[Completion]) -> Iterator[bytes]:
        """A stream's events before the first update. The completions have only just begun."""

    @abstractmethod
    def events(self, update: Update) -> Iterator[bytes]: ...

    @abstractmethod
    def closing(self, completions: Sequence[Completion]) -> Iterator[bytes]: ...
