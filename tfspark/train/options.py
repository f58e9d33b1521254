"""The keyword options of ``TFOptimizer``'s constructors, each with its type, default and help."""

import os
from collections.abc import Sequence
from typing import Annotated, Any, TypedDict

import tensorflow.compat.v1 as tf

from tfspark.arguments import Option, declared_options


class RunOptions(TypedDict, total=False):
    """Those that no constructor takes by position."""

    val_split: Annotated[
        float, Option(0.0, "The share of records to hold out, for a dataset without ``val_rdd``.")
    ]
    num_workers: Annotated[
        int | tuple[int, int] | None,
        Option(
            None,
            "The worker count. By default each Spark task slot gets one, as long as each worker "
            "has at least 8 rows a step. With ``(least, most)``, training starts once ``least`` "
            "slots are free, and grows and shrinks with the cluster.",
        ),
    ]
    threads_per_worker: Annotated[
        int | None, Option(None, "Each worker's thread count; by default ``spark.task.cpus``.")
    ]
    max_retries: Annotated[
        int, Option(3, "How often one ``optimize()`` relaunches after losing a worker.")
    ]
    gradient_compression: Annotated[
        str | None,
        Option(None, '``"bfloat16"`` halves the traffic, and rounds gradients to 3 digits.'),
    ]
    ignore: Annotated[Sequence[str], Option((), "Codes of the shape checker's findings to ignore.")]
    progress: Annotated[bool, Option(True, "Whether to show progress.")]
    sync_batch_norm: Annotated[
        bool,
        Option(
            True,
            "False lets batch norm use each worker's own rows. That saves collectives, but the "
            "weights then depend on the number of workers.",
        ),
    ]


class SessionOptions(TypedDict, total=False):
    session_config: Annotated[
        tf.ConfigProto | None,
        Option(None, "The ``ConfigProto`` of the workers' sessions, and of a new ``sess``."),
    ]
    model_dir: Annotated[
        str | os.PathLike[str] | None, Option(None, "A folder or URL for checkpoints.")
    ]


class ClipOptions(TypedDict, total=False):
    clip_norm: Annotated[
        float | None, Option(None, "The largest L2 norm of all gradients together.")
    ]
    clip_value: Annotated[
        float | tuple[float, float] | None,
        Option(None, "``(min, max)`` for each element of a gradient; ``c`` means ``(-c, c)``."),
    ]


class TrainOpOptions(RunOptions, SessionOptions):
    """A train op does its own clipping."""


class KerasOptions(RunOptions, ClipOptions):
    """``from_keras`` takes the others by position."""


class Options(RunOptions, SessionOptions, ClipOptions):
    """All of them."""


def with_defaults(given: Options) -> Options:
    defaults: Any = {
        name: option.default for name, (_, option) in declared_options(Options).items()
    }
    return defaults | given
