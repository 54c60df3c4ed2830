"""`tilework chat`. Only the replies go to stdout."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress

from tilework import llm
from tilework.cli import generating as shared
from tilework.cli.arguments import DeviceName, ModelName, Revision, Variant, Weights
from tilework.errors import ArgumentError
from tilework.ops import DEFAULT_VARIANT

_Messages = list[dict[str, str]]


def chat(
    name: ModelName,
    weights: Weights = "auto",
    device: DeviceName = None,
    variant: Variant = DEFAULT_VARIANT,
    revision: Revision = None,
    threads: shared.Threads = None,
    context: shared.Context = None,
    kv_dtype: shared.KvDtype = None,
    draft: shared.Draft = None,
    speculate: shared.Speculate = True,
    system: shared.System = None,
    template_variable: shared.TemplateVariable = None,
    max_tokens: shared.MaxTokens = 2048,
    temperature: shared.Temperature = None,
    top_k: shared.TopK = None,
    top_p: shared.TopP = None,
    min_p: shared.MinP = None,
    repetition_penalty: shared.Repetition = None,
    presence_penalty: shared.Presence = None,
    frequency_penalty: shared.Frequency = None,
    logit_bias: shared.LogitBias = None,
    seed: shared.Seed = None,
    stop: shared.Stop = None,
    ignore_eos: shared.IgnoreEos = False,
) -> None:
    """Talk with a language model. Ctrl-C stops a reply, and Ctrl-D ends the chat."""
    if sys.stdin is None:
        raise ArgumentError("Standard input is closed. Open it, or use `tilework generate`.")
    model, options = shared.prepare(locals())
    if model.chat_template is None:
        raise ArgumentError(f"{name} has no chat template. Use `tilework generate` with it.")
    opening, history = shared.opening(system), _Messages()
    limit = model.context - min(max_tokens, model.context // 4)

    def length(turns: _Messages) -> int:
        return len(model.encode([*opening, *turns], options["template_variables"]))

    is_terminal, has_refused = sys.stdin.isatty() and sys.stdout.isatty(), False
    for line in _lines(is_terminal):
        try:
            turns = _fitted(length, [*history, {"role": "user", "content": line}], limit)
            stream = model.stream([*opening, *turns], **options)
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


def _lines(is_terminal: bool) -> Iterator[str]:
    if is_terminal:
        # Importing it gives `input` line editing and recall.
        with suppress(ImportError):
            import readline  # noqa: F401
    with suppress(EOFError):
        while True:
            if (line := input("> " if is_terminal else "")).strip():
                yield line
    if is_terminal:
        print()


def _fitted(length: Callable[[_Messages], int], turns: _Messages, limit: int) -> _Messages:
    """The latest turns. To forget any makes the rest run again, so it forgets many at once."""
    if length(turns) > limit:
        while len(turns) > 1 and length(turns) > limit * 2 // 3:
            turns = turns[2:]
    return turns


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
