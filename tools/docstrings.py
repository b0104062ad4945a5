"""An extension for griffe, which reads the docstrings for the API reference."""

import re
from typing import Any

from griffe import Extension, Object

_SHARED = re.compile(r"^    (\w+(?:,\s+\w+)+): (.*(?:\n {8}.*)*)", re.MULTILINE)


class SharedDescriptions(Extension):
    """Give each name in `mean, std: ...` that description. griffe takes `std` for a type."""

    def on_instance(self, *, obj: Object, **_: Any) -> None:
        def each(entry: re.Match[str]) -> str:
            return "\n".join(f"    {name.strip()}: {entry[2]}" for name in entry[1].split(","))

        if obj.docstring:
            obj.docstring.value = _SHARED.sub(each, obj.docstring.value)
