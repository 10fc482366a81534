"""Let threads share a model: their calls take turns."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

Model = TypeVar("Model")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Beside the models and not in them, since scikit-learn clones, compares and pickles what they hold.
_locks: "dict[int, tuple[threading.RLock, weakref.ref]]" = {}


def lock_of(model: object) -> threading.RLock:
    try:
        return _locks[id(model)][0]
    except KeyError:
        # No Python code may run when the model is freed: it would swallow a Ctrl-C that came then.
        forget = weakref.ref(model, functools.partial(_locks.pop, id(model)))
        return _locks.setdefault(id(model), (threading.RLock(), forget))[0]


def locked(
    method: Callable[Concatenate[Model, Arguments], Result],
) -> Callable[Concatenate[Model, Arguments], Result]:
    """A warning from inside the method needs a stack level more, for this wrapper."""

    @functools.wraps(method)
    def in_turn(model: Model, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with lock_of(model):
            return method(model, *args, **kwargs)

    return in_turn
