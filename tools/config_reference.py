"""Generate docs/config.md from the fields of the config's schema."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import yaml
from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from fastai_ext.config.schema import KEYS, Config, Import, KeyTag, section_of

__all__ = ["reference_page"]

_INTRODUCTION = """# Config keys

A config is a YAML file for [`fastai-ext train`](command-line.md) or `load_config`. Every key has a
default. The key `optimizer.lr` is `lr` under `optimizer:` in a file, and `optimizer.lr=1e-3` on the
command line. The folder `examples/configs` has some configs, and `python -m tools` generates this
page.

A path is relative to the config file, or on the command line to the working directory. That also
holds for a file of code, and for a folder after `transformers:` or `local-dir:`. The last column
says whether a key may change when you [resume a run](resuming.md).
"""
_OWN_CODE = """## Your own code

An import is written `{target: ..., args: {...}}`. The target also gets each argument that its key
lists as offered, if it has a parameter of that name. A command runs code that only a run's folder
names [if you add `--trust`](command-line.md#runs-that-name-code).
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
        "yes" * any(tag in field.metadata for tag in (KeyTag.FREE_ON_RESUME, KeyTag.FREE_IF_SET)),
    )
    return f"| {' | '.join(cells)} |"


def _table(fields: Mapping[str, FieldInfo]) -> str:
    head = "| Key | Allowed | Default | Meaning | May change |\n|---|---|---|---|---|\n"
    return head + "".join(f"{_row(key, field)}\n" for key, field in fields.items())


def reference_page() -> str:
    """Return the Markdown of docs/config.md."""
    parts = [_INTRODUCTION]
    for name, keys in groupby(KEYS, lambda key: key.rpartition(".")[0]):
        section = section_of(Config.model_fields[name]) if name else Config
        parts += [f"## {name or 'Top level'}\n", f"{section.__doc__}\n"]
        parts.append(_table({key: KEYS[key] for key in keys}))
    return "\n".join([*parts, _OWN_CODE, _table(Import.model_fields)])
