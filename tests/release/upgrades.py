"""Simulate a later release."""

from contextlib import contextmanager

from fastai_ext.config import schema


@contextmanager
def other_defaults():
    """Change the default of a whole section, and that of a key at the top."""

    def set_defaults(values):
        for name, value in values.items():
            schema.Config.model_fields[name].default = value
        schema.Config.model_rebuild(force=True)

    new = {"seed": 7, "loss": schema.LossConfig(lovasz=0, dice=3)}
    old = {name: schema.Config.model_fields[name].default for name in new}
    set_defaults(new)
    try:
        assert (schema.Config().seed, schema.Config().loss.dice) == (7, 3)
        yield
    finally:
        set_defaults(old)
