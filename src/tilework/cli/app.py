"""The table of commands."""

import typer

from tilework.cli.batch import batch
from tilework.cli.cache import cache
from tilework.cli.chat import chat
from tilework.cli.explain import explain
from tilework.cli.finetune import finetune
from tilework.cli.generate import generate
from tilework.cli.prepare import prepare
from tilework.cli.profile import profile
from tilework.cli.quantize import quantize
from tilework.cli.registries import devices, ops
from tilework.cli.serve import serve

app = typer.Typer(
    help="Tilework: a tensor compiler and runtime in pure Python.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (generate, chat, serve, batch, finetune, quantize, prepare):
    app.command()(command)
for report in (devices, ops, cache, explain):
    app.command()(report)
# A script's own options pass through.
app.command(context_settings={"ignore_unknown_options": True})(profile)
