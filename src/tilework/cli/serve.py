"""`tilework serve`."""

from typing import Annotated, Any

from typer import Option

from tilework import llm, settings
from tilework.cli.arguments import Loading, ModelName, running, with_groups
from tilework.cli.terminal import ProgressDisplay


def _access(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Access")


def _limit(text: str) -> Any:
    return Option(help=text, rich_help_panel="Limits")


@with_groups
def serve(
    name: ModelName,
    *,
    loading: Loading,
    alias: Annotated[
        list[str] | None, Option(help="Another name that clients may call MODEL. Repeatable.")
    ] = None,
    embedder: Annotated[
        str | None, Option(metavar="MODEL", help="A model for /v1/embeddings.")
    ] = None,
    embedder_precision: Annotated[str, Option(help="One of fp32, bf16, int8.")] = "fp32",
    prefix_cache: Annotated[bool, running("Reuse what earlier requests computed.")] = True,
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
                    embedder,
                    precision=embedder_precision,
                    device=loading.device,
                    threads=loading.threads,
                )
            model = llm.load(
                name,
                kv_memory=kv_bytes,
                prefix_cache=prefix_cache,
                progress=progress,
                **vars(loading),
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
