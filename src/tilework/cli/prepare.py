"""`tilework prepare`."""

from typing import Annotated, Any

from typer import Option

from tilework import llm, settings
from tilework.cli.arguments import Compiling, Context, Draft, KvDtype, ModelName, with_groups
from tilework.cli.terminal import ProgressDisplay
from tilework.errors import ArgumentError, DeviceError, FileError, NotFoundError
from tilework.runtime import get_device


@with_groups
def prepare(
    name: ModelName,
    *,
    isa: Annotated[
        list[str] | None,
        Option(help="An instruction set, such as avx2. Repeatable. By default, TILEWORK_ISA's."),
    ] = None,
    compiling: Compiling,
    embedder: Annotated[str | None, Option(metavar="MODEL", help="An embedding model.")] = None,
    embedder_precision: Annotated[str, Option(help="One of fp32, bf16, int8.")] = "fp32",
    context: Context = None,
    kv_dtype: KvDtype = None,
    draft: Draft = None,
) -> None:
    """Fill the cache with all that `serve` needs with the same options, on other machines too."""
    names = (
        [each for text in isa for each in text.split(",")] if isa else settings.instruction_sets()
    )
    if not names:
        raise ArgumentError(
            "Name the instruction sets of the machines that will run the model, as in --isa avx2."
        )
    job = name, vars(compiling) | {"context": context, "kv_dtype": kv_dtype, "draft": draft}
    encoder = None if embedder is None else (embedder, embedder_precision)

    for each in names:
        _apart(each, _check_host, each)
    for each in names:
        _apart(each, _run, *job, encoder)
    # Only now, since a later set's entries may have pushed an earlier one's out.
    for each in names:
        try:
            _apart(each, _run, *job, encoder, is_sealed=True)
        except NotFoundError as error:
            raise FileError(
                f"The cache in {settings.cache_folder()} did not keep what was built. See that it "
                "can be written, that the disk has room, and that TILEWORK_CACHE_SIZE is enough."
            ) from error
    print(f"Prepared {settings.cache_folder()} for TILEWORK_ISA={','.join(names)}")


def _apart(isa: str, function: Any, *arguments: Any, is_sealed: bool = False) -> None:
    """Call it in a new process, since a process has one instruction set."""
    import loky

    variables = {"TILEWORK_ISA": isa, "TILEWORK_CACHE_SEALED": str(int(is_sealed))}
    with loky.ProcessPoolExecutor(1, env=variables) as process:
        process.submit(function, *arguments).result()


def _check_host(isa: str) -> None:
    try:
        get_device("cpu")
    except DeviceError as error:
        raise DeviceError(
            f"Cannot prepare for {isa!r} on this machine, since packing the weights and trying the "
            f"model run that set's own code. Prepare on a machine that has it. ({error})"
        ) from error


def _run(name: str, options: dict[str, Any], encoder: tuple[str, str] | None) -> None:
    """One Program serves every request, so one request shows that nothing is missing."""
    with ProgressDisplay() as progress:
        llm.load(name, progress=progress, **options).generate([0], max_tokens=1)
    if encoder is not None:
        llm.load_embedder(encoder[0], precision=encoder[1], device=options["device"]).embed("Text")
