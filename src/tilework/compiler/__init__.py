"""From a graph to a Program: simplify, fuse, select, pack weights, plan memory."""

from tilework.compiler.entry import compilation_count, compile_graph, pack
from tilework.compiler.explain import Choice, Explanation, KernelReport, explain

__all__ = [
    "Choice",
    "Explanation",
    "KernelReport",
    "compilation_count",
    "compile_graph",
    "explain",
    "pack",
]
