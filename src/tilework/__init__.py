"""Tilework: a tensor compiler and runtime in pure Python."""
