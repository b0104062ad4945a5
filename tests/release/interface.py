"""List what the package offers, one fact to a line.

`python -m tests.release.interface` adds new facts to the listing. It never removes one.
"""

import argparse
import inspect
import re
import sys
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

import fastai_ext as fx
from fastai_ext.cli import arguments
from fastai_ext.experiment.schema import Config
from tests.processes import FIXTURES, ROOT

LISTING = FIXTURES / "interface.txt"
PLAIN = (bool, int, float, str, tuple, list, type(None))


def parameters_of(value):
    try:
        return [
            parameter
            for parameter in inspect.signature(value).parameters.values()
            if parameter.name != "self"
        ]
    except (TypeError, ValueError):  # a property, or a class that is built in
        return []


def public_objects(manual=None):
    """Yield the public names, and the members that `manual` mentions, or else all of them."""
    for name in fx.__all__:
        yield name, (value := getattr(fx, name))
        owners = [base for base in getattr(value, "__mro__", ()) if "fastai_ext" in base.__module__]
        for member in {key for owner in owners for key in vars(owner) if not key.startswith("_")}:
            if manual is None or re.search(rf"[.`](?!on_){member}\b", manual):
                yield f"{name}.{member}", getattr(value, member)


def facts_of_object(name, value):
    yield f"name {name}"
    for base in getattr(value, "__mro__", ())[1:-1]:
        if base.__name__ in fx.__all__ or "fastai_ext" not in base.__module__:
            yield f"name {name} is a {base.__name__}"
    for place, parameter in enumerate(parameters_of(value)):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"name {name} takes {'*' if parameter.kind is parameter.VAR_POSITIONAL else '**'}"
            continue
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            yield f"name {name} takes {parameter.name}"
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"name {name} takes {parameter.name} at {place}"
        if parameter.default is not parameter.empty:
            default = parameter.default if type(parameter.default) in PLAIN else ...
            yield f"name {name} takes {parameter.name}={default}"


def facts_of_parser(command, parser):
    yield f"command {command}"
    for place, action in enumerate(parser._get_positional_actions()):
        if isinstance(action, argparse._SubParsersAction):
            for name, own in action.choices.items():
                yield from facts_of_parser(f"{command} {name}", own)
        else:
            yield f"command {command} takes {action.nargs or 1} value(s) at {place}"
    for action in parser._get_optional_actions():
        for flag in action.option_strings:
            yield f"command {command} takes {flag}"
            if not action.required:
                yield f"command {command} takes {flag}={action.default}"


def facts_of_section(section, prefix=""):
    def parts(kind):
        yield kind
        for inner in get_args(kind):
            yield from parts(inner)

    for name, field in section.model_fields.items():
        yield f"key {prefix}{name}"
        for kind in parts(field.annotation):
            if get_origin(kind) is Literal:
                yield from (f"key {prefix}{name}={choice}" for choice in get_args(kind))
            elif inspect.isclass(kind) and issubclass(kind, BaseModel):
                yield from facts_of_section(kind, f"{prefix}{name}.")


def offered(manual=None):
    return {
        *(fact for entry in public_objects(manual) for fact in facts_of_object(*entry)),
        *facts_of_parser("fastai-ext", arguments._parser()),
        *facts_of_parser("basic_train_parser", fx.basic_train_parser()),
        *facts_of_parser("basic_broden_parser", fx.basic_broden_parser()),
        *facts_of_section(Config),
    }


def listed():
    return set(LISTING.read_text().splitlines())


def breaks(listing):
    """Return the facts that are lost, and the arguments that old callers would now lack."""
    now = offered()
    found = [f"lost: {fact}" for fact in listing - now]
    for fact in now - listing:
        new_argument = re.fullmatch(r"(.+) takes ([\w-]+)", fact)
        is_required = not any(other.startswith(f"{fact}=") for other in now)
        if new_argument and new_argument[1] in listing and is_required:
            found.append(f"newly required: {fact}")
    return sorted(found)


def unlisted(listing):
    manual = " ".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
    return sorted(offered(manual) - listing)


if __name__ == "__main__":
    if problems := breaks(listed()):
        sys.exit("\n".join(problems))
    LISTING.write_text("".join(f"{fact}\n" for fact in sorted([*listed(), *unlisted(listed())])))
