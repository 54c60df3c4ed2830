"""From a graph to a Program: simplify, fuse, select, pack weights, plan memory."""

from tilework.compiler.context import Context
from tilework.compiler.entry import (
    compilation_count,
    compile_graph,
    compile_network,
    compile_source,
    pack,
)
from tilework.compiler.explain import Choice, Explanation, KernelReport, explain
from tilework.compiler.pipeline import Compilation, kernel_program
from tilework.compiler.setup import are_finite, run_setup

__all__ = [
    "Choice",
    "Compilation",
    "Context",
    "Explanation",
    "KernelReport",
    "are_finite",
    "compilation_count",
    "compile_graph",
    "compile_network",
    "compile_source",
    "explain",
    "kernel_program",
    "pack",
    "run_setup",
]
