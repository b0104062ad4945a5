"""The earlier form of some calls, until the commands have switched. Delete it then."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar, cast

from fastai_ext.base.files import claim
from fastai_ext.inference import outputs
from fastai_ext.inference.options import AS_TRAINED, PredictOptions

F = TypeVar("F", bound=Callable[..., Any])


def takes_old_options(function: F) -> F:
    @wraps(function)
    def adapted(predictor: Any, second: Any, *args: Any, **kwargs: Any) -> Any:
        args = tuple(arg for arg in args if not isinstance(arg, int))  # the ignore label
        if given := {name: kwargs.pop(name) for name in vars(AS_TRAINED) if name in kwargs}:
            kwargs["options"] = PredictOptions(**given)
        if "areas" in kwargs:
            del kwargs["confidence"], kwargs["polygons"]
            second = replace(second, areas=kwargs.pop("areas"))
            claim({second.areas: outputs._AREAS} if second.areas else {})
            for own in second.images.values() if kwargs.pop("overlays") else ():
                own[next(iter(own)).with_suffix(".overlay.jpg")] = outputs._OVERLAY
        return function(predictor, second, *args, **kwargs)

    return cast(F, adapted)
