"""Recorded operations, and how they become Programs and run. Nothing here knows `Tensor`."""
