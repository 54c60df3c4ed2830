"""What a server calls its models, whom it answers, and how much it takes on."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tilework.errors import ArgumentError
from tilework.llm.options import check_integer


@dataclass(frozen=True)
class ServerOptions:
    """The names that a server answers to, who may call it, and its limits."""

    # What requests may give as their `model`. The aliases are other names for the first.
    name: str
    aliases: Sequence[str] = ()
    embedder_name: str = "embedder"
    api_key: str | None = field(default=None, repr=False)
    # Whether to refuse a `Host` header that is neither loopback nor one of `allowed_hosts`.
    checks_host: bool = True
    allowed_hosts: Sequence[str] = ()
    # Running and waiting together. Each choice of each prompt counts as one.
    max_requests: int = 128
    max_request_bytes: int = 2 * 10**6
    # How long a client may take to send its body, or leave its answer unread.
    client_seconds: float = 60.0

    def __post_init__(self) -> None:
        for name in ("max_requests", "max_request_bytes"):
            check_integer(name, getattr(self, name), 1)
        for name in ("aliases", "allowed_hosts"):
            if isinstance(value := getattr(self, name), str):
                raise ArgumentError(f"{name} is {value!r}. Pass a list of names.")
        if self.api_key == "":
            raise ArgumentError("api_key is empty. Give a key, or None to ask for none.")
