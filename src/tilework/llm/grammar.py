"""What a reply may be, given a schema and tools, as a grammar in llguidance's dialect of Lark.

JSON is spaced as `json.dumps` does it. If white space is free, small models never stop writing it.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from tilework.llm.tools import CallFormat, Tool, Toolbox

_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# The keywords that leave `properties` the only source of an object's keys.
_PLAIN = {"type", "properties", "required", "title", "description", "$schema", "$defs"}


class Grammar(NamedTuple):
    source: str
    # Whose schema each of the first lines holds, for errors.
    owners: tuple[str, ...]


def reply_grammar(schema: Mapping[str, Any]) -> Grammar:
    return Grammar(f"start: {_json(schema)}", ("The schema",))


def call_grammar(
    toolbox: Toolbox,
    format: CallFormat,
    schema: Mapping[str, Any] | None,
    markers: Mapping[str, int],
) -> Grammar:
    """Calls, or unless they are forced, a reply that `schema` holds if there is one.

    `markers` has the ids of the tokens that no text matches, but that a reply may have.
    """

    def literal(text: str) -> str:
        if text in markers:
            return f"<[{markers[text]}]>"
        return json.dumps(text, ensure_ascii=False) if text else ""

    # Each schema is a rule of its own, so that its references start from its own root.
    rules, owners, calls = {}, [], []
    for index, tool in enumerate(toolbox.callable):
        is_held = toolbox.is_forced or tool.strict
        rules[f"arguments{index}"] = _json(_arguments(tool) if is_held else {"type": "object"})
        owners.append(f"The schema of the tool {tool.name!r}")
        # Cut as JSON is, since the lexer takes the longest match and never goes back.
        name, key = (json.dumps(x, ensure_ascii=False) for x in (tool.name, format.arguments_key))
        head = " ".join(map(literal, ["{", '"name"', ": ", name, ", ", key, ": "]))
        calls.append(f'{head} arguments{index} "}}"')
    if schema is not None:
        rules["reply"] = _json(schema)
        owners.append("The schema")

    opener, padding, closer = map(literal, (format.opener, format.padding, format.closer))
    rules["call"] = " | ".join(calls)
    if format.is_list:
        again = '(", " call)*' if toolbox.is_parallel else ""
        rules["rest"] = f'" "? "[" call {again} "]"'
    else:
        again = f'("\\n" {opener} rest)?' if toolbox.is_parallel else ""
        rules["rest"] = f"{padding} call {padding} {closer} {again}"

    if toolbox.is_forced:
        rules["start"] = f"{opener} rest"
    elif schema is not None:
        rules["start"] = f"{opener} rest | reply"
    else:
        rules |= _free_text(format.opener, opener, markers)
    return Grammar("\n".join(f"{name}: {rule}" for name, rule in rules.items()), tuple(owners))


def _free_text(opener: str, literal: str, markers: Mapping[str, int]) -> dict[str, str]:
    """The rules of a reply that is free until it opens a call."""
    if not opener:
        return {"start": r"rest | /\s*([^{\s](?s:.*))?/"}
    # Such as those around a model's thoughts.
    others = "".join(f" | <[{token}]>" for text, token in markers.items() if text != opener)
    text = {"ANY": "/(?s:.+)/", "text": f"(ANY {others})*"}
    if opener in markers:
        return text | {"start": f"text ({literal} rest)?"}
    return text | {"opened[lazy]": f"ANY? {literal}", "start": "text (opened rest)?"}


def _arguments(tool: Tool) -> Mapping[str, Any]:
    """A function takes no arguments but those that it lists, though JSON Schema allows any."""
    schema = {"type": "object"} | (tool.parameters or {"properties": {}})
    listed, required = schema.get("properties"), schema.get("required", [])
    if not (schema.keys() <= _PLAIN and isinstance(listed, dict) and isinstance(required, list)):
        return schema
    is_closed = all(key in list(listed) for key in required)
    return schema | {"additionalProperties": False} if is_closed else schema


def _json(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _SPACING})}"
