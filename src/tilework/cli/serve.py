"""`tilework serve`."""

from typing import Annotated, Any

from typer import Option

from tilework import llm, settings
from tilework.cli import generating as shared
from tilework.cli.arguments import DeviceName, ModelName, Revision, Variant, Weights
from tilework.cli.terminal import ProgressDisplay
from tilework.ops import DEFAULT_VARIANT


def _access(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Access")


def _limit(text: str) -> Any:
    return Option(help=text, rich_help_panel="Limits")


def serve(
    name: ModelName,
    weights: Weights = "auto",
    device: DeviceName = None,
    variant: Variant = DEFAULT_VARIANT,
    revision: Revision = None,
    alias: Annotated[
        list[str] | None, Option(help="Another name that clients may call MODEL. Repeatable.")
    ] = None,
    embedder: Annotated[
        str | None, Option(metavar="MODEL", help="A model for /v1/embeddings.")
    ] = None,
    embedder_precision: Annotated[str, Option(help="One of fp32, bf16, int8.")] = "fp32",
    threads: shared.Threads = None,
    context: shared.Context = None,
    kv_dtype: shared.KvDtype = None,
    draft: shared.Draft = None,
    speculate: shared.Speculate = True,
    prefix_cache: Annotated[
        bool, Option(help="Reuse what earlier requests computed.", rich_help_panel="Running")
    ] = True,
    host: Annotated[str, _access("Any but a loopback address needs TILEWORK_API_KEY.")] = (
        "127.0.0.1"
    ),
    port: Annotated[int, _access("0 takes any that is free.")] = 8000,
    allow_host: Annotated[
        list[str] | None, _access("Accept this name in Host and Origin headers. Repeatable.")
    ] = None,
    no_api_key: Annotated[
        bool, _access("Listen on any address without TILEWORK_API_KEY.", "--no-api-key")
    ] = False,
    max_requests: Annotated[int, _limit("Running and waiting together. More get 429.")] = 128,
    max_request_size: Annotated[str, _limit("A larger body gets 413.")] = "2MB",
    kv_memory: Annotated[
        str | None, _limit("The most for the KV cache, such as 2GB. By default, what is left.")
    ] = None,
    drain_seconds: Annotated[float, _limit("How long open requests get after SIGTERM.")] = 30,
) -> None:
    """Serve a language model over OpenAI's and Anthropic's APIs."""
    from tilework import server

    kv_bytes = None if kv_memory is None else settings.parse_size("--kv-memory", kv_memory)
    options = server.ServerOptions(
        name=name,
        aliases=alias or (),
        embedder_name=embedder or "",
        api_key=settings.api_key(),
        allowed_hosts=allow_host or (),
        max_requests=max_requests,
        max_request_bytes=settings.parse_size("--max-request-size", max_request_size),
    )
    progress = ProgressDisplay()

    def load() -> tuple[llm.Model, llm.Embedder | None]:
        encoder = None
        with progress:
            if embedder is not None:
                progress("Loading the embedder", None)
                encoder = llm.load_embedder(
                    embedder, precision=embedder_precision, device=device, threads=threads
                )
            model = llm.load(
                name,
                weights=weights,
                device=device,
                variant=variant,
                revision=revision,
                threads=threads,
                context=context,
                kv_memory=kv_bytes,
                kv_dtype=kv_dtype,
                draft=draft,
                speculate=speculate,
                prefix_cache=prefix_cache,
                progress=progress,
            )
        return model, encoder

    server.serve(
        load,
        options,
        host=host,
        port=port,
        waives_key=no_api_key,
        drain_seconds=drain_seconds,
        report=progress.note,
    )
