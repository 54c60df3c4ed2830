"""Devices that belong to other processes, each behind a Ray actor."""
