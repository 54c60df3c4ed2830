"""Clients for a server on loopback. They share its cores, so they do as little as they can."""

import asyncio
import json
import random
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
MESSAGES, EMBEDDINGS = "/v1/messages", "/v1/embeddings"
# In the place of a status, for a client that did not wait for one.
LEFT = 0

_WORDS = ["river", "stone", "why", "blue", "seven", "café", "東京", "🙂", "</s>", "<|im_end|>"]
_SCHEMA = {
    "type": "object",
    "properties": {"unit": {"enum": ["C", "F"]}},
    "required": ["unit"],
    "additionalProperties": False,
}


@dataclass
class Answer:
    status: int
    # As it came, with the marks between chunks.
    body: bytes = b""
    first_event_seconds: float = 0.0

    def events(self) -> list[dict]:
        lines = self.body.split(b"\n")
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]


async def call(port: int, path: str, body: dict | bytes | None, manner: str = "patient") -> Answer:
    """A client may also leave "mid-body", "at once" or "mid-answer", or read "slowly"."""
    data = json.dumps(body).encode() if isinstance(body, dict) else body or b""
    length = 10**9 if manner == "oversized" else len(data) + (manner == "mid-body")
    heading = f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nHost: localhost\r\n"
    start = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(
            f"{heading}Connection: close\r\nContent-Length: {length}\r\n\r\n".encode() + data
        )
        if manner in ("mid-body", "at once"):
            await asyncio.sleep(0.002)
            return Answer(LEFT)
        answer = Answer(int((await reader.readuntil(b"\r\n\r\n")).split()[1]))
        with suppress(ConnectionResetError):
            while chunk := await reader.read(256 if manner == "slowly" else 2**16):
                answer.first_event_seconds = (
                    answer.first_event_seconds or time.perf_counter() - start
                )
                answer.body += chunk
                if manner == "mid-answer":
                    break
                if manner == "slowly":
                    await asyncio.sleep(0.01)
        return answer
    finally:
        writer.close()


def mixed_request(seed: int) -> tuple[str, dict | bytes | None, str]:
    """A path, a body and a manner."""
    choices = random.Random(seed)
    text = " ".join(choices.choices(_WORDS, k=choices.randint(1, 8)))
    common = {"max_tokens": choices.randint(1, 8), "stream": choices.random() < 0.5}
    chat = common | {
        "messages": [{"role": "user", "content": text}],
        "temperature": 1,
        "seed": seed,
    }
    endless = chat | {"max_tokens": 500, "ignore_eos": True}
    tool = {"type": "function", "function": {"name": "weather", "parameters": _SCHEMA}}
    wanted = {"type": "json_schema", "json_schema": {"name": "unit", "schema": _SCHEMA}}
    valid = json.dumps(chat).encode()
    wrong = {choices.choice([*chat, "n", "tools"]): choices.choice([-1, "x", [[]], {"a": 1e30}])}
    anywhere = choices.choice([CHAT, MESSAGES])
    return choices.choice(
        [
            (CHAT, chat, "patient"),
            (CHAT, chat | {"n": 2, "stop": ["e", "the"], "frequency_penalty": 1}, "patient"),
            (CHAT, chat | {"logprobs": True, "top_logprobs": 3}, "slowly"),
            (CHAT, chat | {"response_format": wanted}, "patient"),
            (CHAT, chat | {"tools": [tool], "tool_choice": "required"}, "patient"),
            (TEXT, common | {"prompt": text}, "patient"),
            (MESSAGES, chat, "patient"),
            (EMBEDDINGS, {"input": [text, text[::-1]]}, "patient"),
            (choices.choice(["/health", "/ready", "/metrics", "/v1/models"]), None, "patient"),
            (anywhere, endless | {"stream": True}, "mid-answer"),
            (anywhere, endless, choices.choice(["mid-body", "at once"])),
            (anywhere, valid[: choices.randrange(len(valid))], "patient"),
            (anywhere, choices.randbytes(64), "patient"),
            (anywhere, chat | wrong, "patient"),
            (anywhere, b"", "oversized"),
        ]
    )


async def soak(port: int, seeds: Iterable[int], clients: int = 16) -> Counter[int]:
    """How many requests got each status. A stream that ends in an error counts as a 500."""
    statuses, requests = Counter[int](), map(mixed_request, seeds)

    async def client() -> None:
        for request in requests:
            answer = await call(port, *request)
            statuses[
                500 if answer.status == 200 and b'"error":{' in answer.body else answer.status
            ] += 1

    await asyncio.gather(*(client() for _ in range(clients)))
    return statuses
