"""Reverse-mode differentiation, from a graph to graphs, by rules in ordinary operations."""

from tilework.autodiff.linearization import Linearization, linearize
from tilework.autodiff.rule import Entry, Refusal, Use
from tilework.autodiff.sweep import RECOMPUTE

__all__ = ["RECOMPUTE", "Entry", "Linearization", "Refusal", "Use", "linearize"]
