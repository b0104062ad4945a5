"""Read and write the YAML of configs, within limits."""

import re
import reprlib
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import yaml

from fastai_ext.base.tables import read_text
from fastai_ext.errors import ConfigError, DataError

__all__ = ["DEEPEST", "LARGEST_BYTES", "MOST_REPEATED", "dump_yaml", "parse_yaml", "read_yaml"]

LARGEST_BYTES = 2**20
DEEPEST = 32  # levels of nesting, with the aliases written out
MOST_REPEATED = 100_000  # characters that all aliases together stand for
_LONGEST_INTEGER = 100  # characters; Python takes quadratic time over a long one
_TAG = "tag:yaml.org,2002:"


class _Extent(NamedTuple):
    """How large a node is, with its aliases written out."""

    characters: int
    depth: int


class _Refusal(yaml.MarkedYAMLError):
    """Sound syntax that is refused. `problem` includes the remedy."""

    def __init__(self, problem: str, mark: Any) -> None:
        super().__init__(problem=problem, problem_mark=mark)


class _Loader(yaml.SafeLoader):
    """Enforces the limits, and refuses a key that is given twice, where PyYAML keeps the last."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._extents: dict[yaml.Node, _Extent] = {}  # of the nodes that are complete
        self._depth = self._repeated = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        self._depth += 1
        self._check_depth(self._depth, event.start_mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        assert node is not None
        if not isinstance(event, yaml.AliasEvent):
            self._extents[node] = self._measure(node)
            return node
        if node not in self._extents:
            raise _Refusal(f"*{event.anchor} contains itself. Remove it", event.start_mark)
        self._check_depth(self._depth + self._extents[node].depth, event.start_mark)
        self._repeated += self._extents[node].characters
        if self._repeated > MOST_REPEATED:
            problem = f"the aliases repeat over {MOST_REPEATED:,} characters. Use fewer"
            raise _Refusal(problem, event.start_mark)
        return node

    @staticmethod
    def _check_depth(depth: int, mark: Any) -> None:
        if depth > DEEPEST:
            raise _Refusal(f"values are nested over {DEEPEST} deep. Flatten them", mark)

    def _measure(self, node: yaml.Node) -> _Extent:
        if isinstance(node, yaml.ScalarNode):
            return _Extent(len(node.value) + 1, 1)
        is_mapping = isinstance(node, yaml.MappingNode)
        if is_mapping:
            self._check_keys(node)
        children = [part for pair in node.value for part in pair] if is_mapping else node.value
        extents = [self._extents[child] for child in children]
        return _Extent(
            1 + sum(extent.characters for extent in extents),
            1 + max((extent.depth for extent in extents), default=0),
        )

    @staticmethod
    def _check_keys(node: yaml.Node) -> None:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise _Refusal(f"{key.value[:80]} is given twice. Keep one", key.start_mark)
                seen.add(key.value)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            if node.tag == f"{_TAG}int" and len(node.value) > _LONGEST_INTEGER:
                raise ValueError
            return super().construct_object(node, deep)
        # PyYAML converts whatever looks like a date or a number, or is tagged as one, unchecked.
        except (ValueError, LookupError, AttributeError, TypeError, OverflowError):
            value = reprlib.repr(node.value) if isinstance(node, yaml.ScalarNode) else "this"
            kind = node.tag.removeprefix(_TAG).replace("timestamp", "date")
            problem = f"{value} is no valid {kind}. Correct it, or put it in quotes if it is text"
            raise _Refusal(problem, node.start_mark) from None


class _Dumper(yaml.SafeDumper):
    """Writes what `_Loader` reads back the same."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, value: str | PurePath) -> yaml.Node:
        text = str(value)  # only double quotes keep every kind of line break
        return self.represent_scalar(f"{_TAG}str", text, None if text.isprintable() else '"')


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_multi_representer(PurePath, _Dumper.represent_text)
# YAML 1.1 takes 1e-4 for text, which a user's own `args` would receive as such.
for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver(
        f"{_TAG}float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
    )


def _check_size(size: int, origin: object) -> None:
    if size > LARGEST_BYTES:
        raise ConfigError(
            f"{origin} has {size:,} bytes, and a config may have {LARGEST_BYTES:,}. Put long lists "
            "of classes or class weights into files of their own."
        )


def parse_yaml(text: str, origin: str) -> Any:
    """Return the value of `text`, or raise a `ConfigError` that names `origin` and the line."""
    _check_size(len(text), origin)
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # the last two from "\UFFFFFFFF"
        place, problem = "", str(error).partition("\n")[0]
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            place, problem = f", line {error.problem_mark.line + 1}", str(error.problem)
        if not isinstance(error, _Refusal):
            problem = f"{problem[:200]}. Write YAML as `key: value`, indented with spaces"
            if "\xa0" in text:  # pasted from a web page, and invisible in an editor
                line = text.count("\n", 0, text.index("\xa0")) + 1
                problem += f". Line {line} has a no-break space: type a plain one in its place"
        raise ConfigError(f"{origin}{place}: {problem}.") from None


def read_yaml(path: Path) -> Any:
    """Return the value of a file, or raise a `ConfigError` that names it."""
    _check_size(path.stat().st_size, path)
    try:
        return parse_yaml(read_text(path), str(path))
    except DataError as error:
        raise ConfigError(" ".join("{} {}. {}".format(*fault) for fault in error.faults)) from None


def dump_yaml(values: dict[str, Any]) -> str:
    """Return text that `read_yaml` reads as `values`, but with lists for tuples and text for paths.

    Raises:
        ConfigError: The text would be too large to read.
    """
    text = yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    _check_size(len(text.encode()), "With every key written out, the config")
    return text
