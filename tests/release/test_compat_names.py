"""What a patch installs is pickled by its name in `compat`, so that name must stay."""

from importlib import import_module

INSTALLED = {
    "arrays": ["_array", "_is1d"],
    "dates": ["_add_datepart", "_add_elapsed_times", "_make_date"],
    "exports": ["_KeptSteps"],
    "imports": ["doc"],
    "learners": ["_half_if_the_model_is"],
    "optimizers": ["_load_state_dict", "_state_dict"],
    "processes": ["_AnyDeviceDDP", "_barrier"],
    "showing": ["_Key"],
}


def test_names_that_a_pickle_can_hold_still_import():
    for module, names in INSTALLED.items():
        assert set(names) <= set(dir(import_module(f"fastai_ext.compat.{module}")))
