"""Generate docs/api.md from the signatures and docstrings of the public names."""

import ast
import inspect
import json
import re
import textwrap
from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import fastai_ext

__all__ = ["COMMAND", "GROUPS", "api_page"]

COMMAND = "python -m tools.api_reference > docs/api.md"


class Group(NamedTuple):
    """A section of the page, the page that shows its names in use, and those names in order."""

    title: str
    see: str
    names: str


GROUPS = [
    Group(
        "Data",
        "[Data](data.md)",
        """open_dataset SegmentationData segmentation_bunch Augmentation Preprocessing class_pixels
        dataset_mean_and_std BalancingSampler""",
    ),
    Group(
        "Collates and the adapter",
        "[Callbacks, collates and the adapter](callbacks.md#collates)",
        "set_collates ScaleJitterCollate ScaleJitter resize_sample UperNetValResize UperNetAdapter",
    ),
    Group(
        "Models and weights",
        "[Models and losses](models.md)",
        "UPerNet load_weights load_upernet upernet_ckpt parameter_table",
    ),
    Group(
        "Losses",
        "[Models and losses](models.md#losses)",
        """CrossEntropyLoss DiceLoss FocalLoss LovaszLoss WeightedSum class_weights
        read_class_weights""",
    ),
    Group(
        "Training",
        "[Training and resume](training.md)",
        "fit_and_log FitResult seed_everything OneCycle Flat FlatCosine Polynomial",
    ),
    Group(
        "Callbacks that add scores",
        "[Callbacks, collates and the adapter](callbacks.md)",
        """SegmentationMetrics ConfusionMatrixClbk cm_pred_func cm_target_func DataTime
        ImagesPerSecond StepProfile LearnerMetrics""",
    ),
    Group(
        "Callbacks that steer a fit",
        "[Training and resume](training.md#the-parts-without-the-driver)",
        """ScheduleLR GradientAccumulation GradientNormClipping AveragedWeights EarlyStopping
        Checkpointer RunLogger Autocast BnFreeze AddTargetClbk""",
    ),
    Group(
        "Scores and metrics",
        "[Scores, audits and folds](scores.md)",
        """evaluate Evaluation audit Audit ConfusionMatrix BoundaryF1 PrecisionRecallCurve
        TopKAccuracy mean_rank true_class_rank RunningAverage""",
    ),
    Group(
        "Prediction and plots",
        "[Shipping a model](guides/shipping.md)",
        "Predictor plot_predictions plot_class_iou plot_confusion plot_history",
    ),
    Group(
        "Objects and parts",
        "[Models and losses](models.md#objects-and-parts)",
        "PartTable MultiTaskUPerNet MultiTaskLoss ObjectPartMetrics",
    ),
    Group(
        "Configs and scripts",
        "[Command line](command-line.md#from-python)",
        """load_config build_learner fit_options basic_train_parser basic_broden_parser get_args
        ProgressBarCtx""",
    ),
    Group(
        "Several processes",
        "[Several processes and CUDA](processes.md)",
        """DistributedTraining process_group all_reduce_sum reduce_dict get_rank get_world_size
        is_main_process is_dist_avail_and_initialized setup_for_distributed""",
    ),
    Group(
        "Tensors",
        "[Callbacks, collates and the adapter](callbacks.md#what-torch-and-fastai-have)",
        "resize round2nearest_multiple one_hot2d binary_score",
    ),
    Group(
        "Errors",
        "[Training and resume](training.md#when-something-goes-wrong)",
        """FastaiExtError InputError ConfigError DataError CheckpointError NonFiniteError
        ResourceError RankError""",
    ),
]

# Members that only the pack calls. Whatever the page lists is public for good.
_INTERNAL = {
    *("apply", "coarse_logits", "crop_shape", "denominator", "for_bands", "momentum"),
    *("prepare", "scale_for", "shape_for", "unstretch"),
}
_INTRODUCTION = f"""# API reference

Every public name, as in `import fastai_ext as fx` and then `fx.open_dataset`. The modules that hold
them are not public. Shapes use `B` for the batch, `C` for classes or channels, and `H` and `W` for
height and width.

This page is generated from the docstrings, by
`{COMMAND}`.
"""
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises):\n", re.MULTILINE)
_PLAIN = (bool, int, float, str, tuple, type(None))
_WIDTH = 100


def _default_sources(value: Any) -> dict[str, ast.expr]:
    """Return each parameter's default as it is written. A dataclass has no such source."""
    function = value.__init__ if inspect.isclass(value) else value
    if is_dataclass(value):
        return {}
    [definition] = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(definition, ast.FunctionDef)
    arguments = definition.args
    pairs = [
        *zip(reversed(arguments.args), reversed(arguments.defaults), strict=False),
        *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
    ]
    return {argument.arg: default for argument, default in pairs if default is not None}


def _default(value: Any, source: ast.expr | None) -> str:
    # The value of a call may depend on the machine, as the number of workers does.
    if type(value) in _PLAIN and not isinstance(source, ast.Call):
        return json.dumps(value) if isinstance(value, str) else repr(value)
    return "..." if source is None else ast.unparse(source)


def _parameters(value: Any) -> Iterator[str]:
    sources, has_star = _default_sources(value), False
    for name, parameter in inspect.signature(value).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and not has_star:
            yield "*"
        has_star = parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_POSITIONAL)
        if parameter.default is not parameter.empty:
            yield f"{name}={_default(parameter.default, sources.get(name))}"
        elif name != "self":
            yield str(parameter.replace(annotation=parameter.empty))


def _signature(name: str, value: Any) -> str:
    """Return a call's form as a block of code, broken between parameters."""
    lines = [f"{name}("]
    for parameter in _parameters(value):
        if len(lines[-1]) + len(parameter) >= _WIDTH:
            lines.append("    ")
        lines[-1] += f"{parameter}, "
    text = "\n".join(map(str.rstrip, lines)).removesuffix(",")
    return f"```py\n{text})\n```"


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _entries(section: str) -> Iterator[tuple[str, str]]:
    """Yield each name of an `Args` block or the like, in backticks, with its description."""
    for entry in re.split(r"\n(?=\S)", textwrap.dedent(section).strip()):
        names, _, description = _one_line(entry).partition(": ")
        yield ", ".join(f"`{name}`" for name in names.split(", ")), description


def _blocks(value: Any) -> Iterator[str]:
    """Turn a docstring into blocks of Markdown."""
    text, *sections = _SECTION.split(inspect.cleandoc(value.__doc__))
    yield from map(_one_line, text.strip().split("\n\n"))
    for title, section in zip(sections[::2], sections[1::2], strict=True):
        if title == "Returns":
            yield f"**Returns:** {_one_line(section)}"
            continue
        if title != "Args":
            yield f"**{title}:**"
        yield "\n".join(f"- {names}: {description}" for names, description in _entries(section))


def _members(kind: type) -> dict[str, Any]:
    """Return the documented methods and properties, except those of a public or foreign base."""
    public = vars(fastai_ext)["__all__"]
    public_bases = [base for base in kind.__mro__[1:] if base.__name__ in public]
    owners = [
        base
        for base in kind.__mro__
        if base.__module__.startswith("fastai_ext.")
        and not any(issubclass(public, base) for public in public_bases)
    ]
    names = (name for owner in owners for name in vars(owner) if not name.startswith(("_", "on_")))
    members = {name: getattr(kind, name) for name in names if name not in _INTERNAL}
    return {
        name: member
        for name, member in members.items()
        if (isinstance(member, property) or inspect.isroutine(member)) and member.__doc__
    }


def _member_blocks(kind: type, described: dict[Any, str]) -> Iterator[str]:
    """Describe a class's members. `described` has the class that each was first shown under."""
    brief, methods = [], []
    for name, member in _members(kind).items():
        call = "" if isinstance(member, property) else f"({', '.join(_parameters(member))})"
        if (first := described.setdefault(member, kind.__name__)) != kind.__name__:
            brief.append(f"- `.{name}{call}`: As in {_link(first)}.")
        elif len(blocks := list(_blocks(member))) == 1 or isinstance(member, property):
            brief.append(f"- `.{name}{call}`: {' '.join(blocks)}")
        else:
            methods += [f"#### {kind.__name__}.{name}", _signature(name, member), *blocks]
    if brief:
        yield from ("**Members:**", "\n".join(brief))
    yield from methods


def _link(name: str) -> str:
    return f"[`{name}`](#{name.lower()})"


def _name_blocks(name: str, described: dict[Any, str]) -> Iterator[str]:
    value = getattr(fastai_ext, name)
    yield f"### {name}"
    if value.__name__ != name:
        yield f"Another name for {_link(value.__name__)}."
        return
    is_class = inspect.isclass(value)
    if is_class and issubclass(value, Exception):
        yield f"A kind of {' and '.join(f'`{base.__name__}`' for base in value.__bases__)}."
    else:
        yield _signature(name, value)
    yield from _blocks(value)
    if is_class:
        yield from _member_blocks(value, described)


def api_page() -> str:
    """Return the Markdown of docs/api.md."""
    index = [
        f"| {group.title} | {', '.join(map(_link, group.names.split()))} |" for group in GROUPS
    ]
    blocks = [_INTRODUCTION.strip(), "\n".join(["| For | Names |", "|---|---|", *index])]
    described: dict[Any, str] = {}
    for group in GROUPS:
        blocks += [f"## {group.title}", f"See also {group.see}."]
        for name in group.names.split():
            blocks += _name_blocks(name, described)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    print(api_page(), end="")
