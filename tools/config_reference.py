"""Generate docs/config.md from the fields of the config's schema."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import yaml
from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from fastai_ext.config.schema import KEYS, Config, Import, KeyTag, section_of

__all__ = ["COMMAND", "reference_page"]

COMMAND = "python -m tools.config_reference > docs/config.md"

_INTRODUCTION = f"""# Config keys

A config is a YAML file for [`fastai-ext train`](command-line.md#train) or `load_config`. Every key
has a default. The key `optimizer.lr` is `lr` under `optimizer:` in a file, and `optimizer.lr=1e-3`
on the command line. [examples/configs](../examples/configs) has CamVid, ADE20K and Cityscapes.

This page is generated from `fastai_ext/config/schema.py`, by
`{COMMAND}`.
"""
_OWN_CODE = """## Your own code

An import is written `{target: ..., args: {...}}`. **This imports and runs that code**, also when
the run is evaluated, so use only configs and run folders that you trust. The target also gets each
argument that its key lists as offered, if it has a parameter of that name.
"""
_TYPE_NAMES = {"boolean": "`true` or `false`", "null": "`null`", "string": "text"}
_BOUNDS = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<=", "exclusiveMaximum": "<"}


def _code(value: Any) -> str:
    """Format a value as YAML, in backticks."""
    return f"`{yaml.safe_dump([value], default_flow_style=True).strip()[1:-1]}`"


def _allowed(schema: Mapping[str, Any]) -> str:
    """Describe in words the values that a JSON schema allows."""
    match schema:
        case {"anyOf": choices}:
            return "; ".join(map(_allowed, choices))
        case {"const": value}:
            return _code(value)
        case {"enum": values}:
            return "; ".join(map(_code, values))
        case {"$ref": _}:
            return "[import](#your-own-code)"
        case {"format": "path"}:
            return "path"
        case {"prefixItems": items}:
            return f"[{', '.join(map(_allowed, items))}]"
        case {"items": item}:
            return f"list of {_allowed(item)}"
        case {"type": "object"}:
            return "mapping"
    bounds = [f"{sign} {schema[name]:g}" for name, sign in _BOUNDS.items() if name in schema]
    return f"{_TYPE_NAMES.get(schema['type'], schema['type'])} {' and '.join(bounds)}".strip()


def _label(tag: KeyTag) -> str:
    return tag.name.lower().replace("_", "-")


def _row(key: str, field: FieldInfo) -> str:
    adapter: TypeAdapter = TypeAdapter(field.rebuild_annotation())
    default = "required"
    if not field.is_required():
        value = field.get_default(call_default_factory=True)
        default = _code(adapter.dump_python(value, mode="json"))
    description = " ".join((field.description or "").split())
    cells = (
        f"`{key}`",
        _allowed(adapter.json_schema()),
        default,
        description,
        ", ".join(_label(tag) for tag in field.metadata if isinstance(tag, KeyTag)),
    )
    return f"| {' | '.join(cells)} |"


def _table(fields: Mapping[str, FieldInfo]) -> str:
    head = "| Key | Allowed | Default | Meaning | Tags |\n|---|---|---|---|---|\n"
    return head + "".join(f"{_row(key, field)}\n" for key, field in fields.items())


def reference_page() -> str:
    """Return the Markdown of docs/config.md."""
    legend = "".join(f"| {_label(tag)} | {tag.value} |\n" for tag in KeyTag)
    parts = [_INTRODUCTION, f"| Tag | Meaning |\n|---|---|\n{legend}"]
    for name, keys in groupby(KEYS, lambda key: key.rpartition(".")[0]):
        section = section_of(Config.model_fields[name]) if name else Config
        parts += [f"## {name or 'Top level'}\n", f"{section.__doc__}\n"]
        parts.append(_table({key: KEYS[key] for key in keys}))
    return "\n".join([*parts, _OWN_CODE, _table(Import.model_fields)])


if __name__ == "__main__":
    print(reference_page(), end="")
