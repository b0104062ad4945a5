"""Call the user's own code, named in a config by its import path."""

import importlib
import inspect
import os
import re
import sys
from functools import reduce
from pathlib import Path
from typing import Any

from fastai_ext.config.schema import Import
from fastai_ext.errors import ConfigError

__all__ = ["anchored_target", "call_import", "untrusted_targets"]

# Layers, losses and networks of known libraries. Their args can fetch weights, but name no code.
_HARMLESS = re.compile(
    r"(torch\.nn|segmentation_models_pytorch(\.losses)?)[:.][A-Z]\w*"
    r"|torchvision\.models\.segmentation[:.](deeplabv3|fcn|lraspp)_\w+"
)


def untrusted_targets(value: Import | list[Import] | None) -> list[str]:
    """Return the targets in a key's value that could do anything, if a stranger chose them."""
    imports = value if isinstance(value, list) else [value]
    return [code.target for code in imports if code and not _HARMLESS.fullmatch(code.target)]


def _split(target: str) -> tuple[str, str]:
    module, _, name = target.rpartition(":" if ":" in target else ".")
    return module, name


def anchored_target(target: str, folder: Path) -> str:
    """Rewrite a target whose module is in `folder` as an absolute `file.py:Name`."""
    module, name = _split(target)
    file = folder / (module if module.endswith(".py") else module.replace(".", "/") + ".py")
    is_file = module.endswith(".py") or os.path.isfile(file)
    return f"{os.path.abspath(file)}:{name}" if is_file else target


def _import_file(file: Path) -> Any:
    """Import a file under its usual name, which pickles and DataLoader workers can find again."""
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    name = ".".join(file.relative_to(root).with_suffix("").parts)
    module = importlib.import_module(name)
    if not file.samefile(module.__file__ or root):
        raise ImportError(f"the name {name!r} is taken by {module.__file__}, so rename the file")
    return module


def call_import(code: Import, key: str, **offered: Any) -> Any:
    """Import and call the user's code, and return its result.

    Args:
        code: The target and its arguments.
        key: The config key that holds `code`, for error messages.
        offered: More arguments, each of which is passed only if the target has such a parameter.
    """
    module_name, attribute = _split(code.target)
    try:
        is_file = module_name.endswith(".py")
        module = (
            _import_file(Path(module_name)) if is_file else importlib.import_module(module_name)
        )
        function: Any = reduce(getattr, attribute.split("."), module)
    except (ImportError, AttributeError, ValueError, OSError) as error:
        raise ConfigError(
            f"{key}: can't import {code.target!r} ({error}). Name it as package.module:Name, or "
            "as file.py:Name."
        ) from error
    try:
        signature = inspect.signature(function)
        arguments = {
            name: offered[name] for name in offered.keys() & signature.parameters
        } | code.args
        signature.bind(**arguments)
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"{key}: can't call {code.target!r} ({error}). Correct its args."
        ) from error
    return function(**arguments)
