"""From tile IR to loop IR, for any target that the registry knows."""

from tilework.lower.instructions import activation_formats, choose_packing
from tilework.lower.kernel import lower
from tilework.lower.loops import Function
from tilework.lower.printer import format_function
from tilework.lower.schedule import schedule

__all__ = [
    "Function",
    "activation_formats",
    "choose_packing",
    "format_function",
    "lower",
    "schedule",
]
