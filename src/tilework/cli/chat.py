"""`tilework chat`. Only the replies go to stdout."""

import sys
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress

from tilework import llm
from tilework.cli.arguments import Loading, ModelName, with_groups
from tilework.cli.generating import Generating, MaxTokens, System, load, opening, standard_input
from tilework.errors import ArgumentError

_Messages = list[dict[str, str]]


@with_groups
def chat(
    name: ModelName,
    *,
    loading: Loading,
    system: System = None,
    max_tokens: MaxTokens = 2048,
    generating: Generating,
) -> None:
    """Talk with a language model. Ctrl-C stops a reply, and Ctrl-D ends the chat."""
    options = generating.arguments(max_tokens=max_tokens)
    model = load(name, loading)
    if model.chat_template is None:
        raise ArgumentError(f"{name} has no chat template. Use `tilework generate` with it.")
    first, history = opening(system), _Messages()
    limit = model.context - min(max_tokens, model.context // 4)

    def length(turns: _Messages) -> int:
        return len(model.encode([*first, *turns], options["template_variables"]))

    source, has_refused = standard_input(), False
    is_terminal = source.isatty() and sys.stdout.isatty()
    lines = _typed_lines() if is_terminal else (line.removesuffix("\n") for line in source)
    for line in filter(str.strip, lines):
        try:
            turns = _fitted(length, [*history, {"role": "user", "content": line}], limit)
            stream = model.stream([*first, *turns], **options)
        except ArgumentError as error:
            _note(f"Error: {error}")
            has_refused = True
            continue
        if forgotten := len(history) + 1 - len(turns):
            _note(f"[The context is full, so the oldest {forgotten} messages are forgotten.]")
        with stream, suppress(KeyboardInterrupt):
            for piece in stream:
                print(piece, end="", flush=True)
        print(flush=True)
        done = stream.completion()
        _note(_summary(done))
        history = [*turns, {"role": "assistant", "content": done.text}]
    if has_refused and not is_terminal:
        sys.exit(1)


def _typed_lines() -> Iterator[str]:
    # Importing it gives `input` line editing and recall.
    with suppress(ImportError):
        import readline  # noqa: F401
    with suppress(EOFError):
        while True:
            yield input("> ")
    print()


def _fitted(length: Callable[[_Messages], int], turns: _Messages, limit: int) -> _Messages:
    """The latest turns. To forget any makes the rest run again, so it forgets many at once."""
    if length(turns) <= limit:
        return turns
    starts = range(0, len(turns) - 1, 2)
    forgotten = bisect_left(starts, True, key=lambda at: length(turns[at:]) <= limit * 2 // 3)
    return turns[2 * forgotten :]


def _summary(done: llm.Completion) -> str:
    count, seconds = len(done.token_ids), done.timings.generation_seconds
    rate = f", {(count - 1) / seconds:.1f} tokens/s" if count > 1 else ""
    ending = {"length": "; cut at the limit", "cancelled": "; stopped"}.get(
        done.finish_reason or ""
    )
    return (
        f"[{count} tokens{rate}; prompt of {done.prompt_tokens}, {done.cached_tokens} of them "
        f"cached, in {done.timings.prompt_seconds:.2f} s{ending or ''}]"
    )


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
