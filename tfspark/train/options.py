"""The keyword options of ``TFOptimizer``'s constructors, each with its type, default and help."""

import functools
import inspect
import os
import re
import textwrap
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, TypedDict, TypeVar, get_args, get_type_hints

import tensorflow.compat.v1 as tf

_Target = TypeVar("_Target", bound=Callable[..., Any])
_END_OF_ARGS = re.compile(r"(?ms)^( *)Args:$.*?(?=\n\n)")


class _Option(NamedTuple):
    default: Any
    help: str


class RunOptions(TypedDict, total=False):
    """Those that no constructor takes by position."""

    val_split: Annotated[
        float, _Option(0.0, "The share of records to hold out, for a dataset without ``val_rdd``.")
    ]
    num_workers: Annotated[
        int | tuple[int, int] | None,
        _Option(
            None,
            "The worker count. By default each Spark task slot gets one, as long as each worker "
            "has at least 8 rows a step. With ``(least, most)``, training starts once ``least`` "
            "slots are free, and grows and shrinks with the cluster.",
        ),
    ]
    threads_per_worker: Annotated[
        int | None, _Option(None, "Each worker's thread count; by default ``spark.task.cpus``.")
    ]
    max_retries: Annotated[
        int, _Option(3, "How often one ``optimize()`` relaunches after losing a worker.")
    ]
    gradient_compression: Annotated[
        str | None,
        _Option(None, '``"bfloat16"`` halves the traffic, and rounds gradients to 3 digits.'),
    ]
    ignore: Annotated[
        Sequence[str], _Option((), "Codes of the shape checker's findings to ignore.")
    ]
    progress: Annotated[bool, _Option(True, "Whether to show progress.")]
    sync_batch_norm: Annotated[
        bool,
        _Option(
            True,
            "False lets batch norm use each worker's own rows. That saves collectives, but the "
            "weights then depend on the number of workers.",
        ),
    ]


class SessionOptions(TypedDict, total=False):
    session_config: Annotated[
        tf.ConfigProto | None,
        _Option(None, "The ``ConfigProto`` of the workers' sessions, and of a new ``sess``."),
    ]
    model_dir: Annotated[
        str | os.PathLike[str] | None, _Option(None, "A folder or fsspec URL for checkpoints.")
    ]


class ClipOptions(TypedDict, total=False):
    clip_norm: Annotated[
        float | None, _Option(None, "The largest L2 norm of all gradients together.")
    ]
    clip_value: Annotated[
        float | tuple[float, float] | None,
        _Option(None, "``(min, max)`` for each element of a gradient; ``c`` means ``(-c, c)``."),
    ]


class TrainOpOptions(RunOptions, SessionOptions):
    """A train op does its own clipping."""


class KerasOptions(RunOptions, ClipOptions):
    """``from_keras`` takes the others by position."""


class Options(RunOptions, SessionOptions, ClipOptions):
    """All of them."""


def with_defaults(given: Options) -> Options:
    defaults: Any = {name: option.default for name, (_, option) in _declared(Options).items()}
    return defaults | given


def takes(options: type) -> Callable[[_Target], _Target]:
    """Show a function's or a class's ``**options`` one by one in ``help()``, and refuse others."""
    declared = _declared(options)

    def decorate(target: Any) -> Any:
        function = target.__init__ if inspect.isclass(target) else target
        *own, _ = (signature := inspect.signature(function)).parameters.values()
        known = {*declared, *(parameter.name for parameter in own)}

        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if unknown := sorted(keywords.keys() - known):
                raise TypeError(
                    f"{target.__qualname__}() got an unexpected keyword argument {unknown[0]!r}"
                )
            return function(*arguments, **keywords)

        added = (
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=o.default, annotation=kind
            )
            for name, (kind, o) in declared.items()
        )
        call.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore
        if inspect.isclass(target):
            target.__init__ = call  # type: ignore[method-assign]
        documented = target if inspect.isclass(target) else call
        documented.__doc__ = _END_OF_ARGS.sub(with_help, target.__doc__ or "", 1)
        return documented

    def with_help(section: re.Match[str]) -> str:
        wrapper = textwrap.TextWrapper(100, section[1] + " " * 4, section[1] + " " * 8)
        entries = (f"{name}: {option.help}" for name, (_, option) in declared.items())
        return "\n".join([section[0], *map(wrapper.fill, entries)])

    return decorate


def _declared(options: type) -> dict[str, tuple[Any, _Option]]:
    hints = get_type_hints(options, include_extras=True)
    return {name: (get_args(hint)[0], get_args(hint)[1]) for name, hint in hints.items()}
