"""llguidance compiles a schema by recursion, and a stack that overflows ends the whole process."""

from collections.abc import Mapping
from typing import Any

from tilework.errors import ArgumentError

# A thread's stack of 8 MB holds about twice this many levels of schemas.
_MOST_LEVELS = 500
# An object's keys are a chain of rules too, even in a constant.
_MOST_NAMES = 5000
# Each of these maps names to schemas.
_TABLES = {"properties", "patternProperties", "$defs", "definitions"}


def check_size(owner: str, schema: Mapping[str, Any]) -> None:
    """References are not resolved. The longest chain of them takes each target at most once."""
    depths: dict[tuple[int, str], int] = {}
    names: set[str] = set()
    # With each value, its depth and the identity of the schema that its references start from.
    pending: list[tuple[object, int, int]] = [(schema, 1, 0)]
    while pending:
        value, depth, base = pending.pop()
        if isinstance(value, list):
            pending += [(item, depth, base) for item in value]
        elif isinstance(value, Mapping):
            base = id(value) if "$id" in value or "id" in value else base
            names.update(value)
            for key, item in value.items():
                if key == "$ref" and isinstance(item, str):
                    depths[base, item] = max(depths.get((base, item), 0), depth)
                elif key == "required" and isinstance(item, list):
                    names.update(name for name in item if isinstance(name, str))
                elif key in _TABLES and isinstance(item, dict):
                    names.update(item)
                    pending.append((list(item.values()), depth + 1, base))
                    continue
                pending.append((item, depth + 1, base))
    if sum(depths.values()) > _MOST_LEVELS:
        raise ArgumentError(
            f"{owner} has too many references: {len(depths):,}, whose depths add up to over "
            f"{_MOST_LEVELS}. Use fewer definitions."
        )
    if len(names) > _MOST_NAMES:
        raise ArgumentError(f"{owner} has over {_MOST_NAMES:,} distinct keys. Use fewer.")
