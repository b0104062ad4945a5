"""A table of a model's parameters."""

from torch import nn

__all__ = ["parameter_table"]


def parameter_table(model: nn.Module) -> str:
    """Return a text table of a model's parameters.

    Args:
        model: Any torch module.

    Returns:
        A line for each parameter, with its name, shape, number of values and whether it is
        trainable or frozen, and a last line with the totals.
    """
    rows = [("parameter", "shape", "count", "state")]
    counts = {"trainable": 0, "frozen": 0}
    for name, parameter in model.named_parameters():
        state = "trainable" if parameter.requires_grad else "frozen"
        counts[state] += parameter.numel()
        rows.append((name, "x".join(map(str, parameter.shape)), f"{parameter.numel():,}", state))
    wide = [max(len(row[column]) for row in rows) for column in range(3)]
    lines = [
        f"{name:<{wide[0]}}  {shape:<{wide[1]}}  {count:>{wide[2]}}  {state}"
        for name, shape, count, state in rows
    ]
    total = f"{sum(counts.values()):,} parameters: {counts['trainable']:,} trainable"
    return "\n".join([*lines, f"{total}, {counts['frozen']:,} frozen"])
