"""From tile IR to loop IR, for any target that the registry knows."""

from tilework.lower.instructions import choose_packing, takes_codes
from tilework.lower.kernel import lower
from tilework.lower.loops import Function
from tilework.lower.printer import format_function
from tilework.lower.schedule import schedule

__all__ = ["Function", "choose_packing", "format_function", "lower", "schedule", "takes_codes"]
