"""The keyword options of ``TFDataset``'s constructors, each with its type, default and help."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypedDict

from tfspark.arguments import Option


class Options(TypedDict, total=False):
    """Those that no constructor takes by position."""

    seed: Annotated[
        int | None,
        Option(
            None,
            "Fixes the order, and the random numbers of maps, transforms and training. By default "
            "one is drawn.",
        ),
    ]
    transform: Annotated[
        Callable[[Any], Any] | None,
        Option(
            None,
            "A Python function from a record to a new record, which the workers call again every "
            "epoch. Declared shapes and types describe its output.",
        ),
    ]
    val_transform: Annotated[
        Callable[[Any], Any] | None,
        Option(
            None,
            "The same for validation and scoring. The default is ``transform``, which must then "
            "not be random.",
        ),
    ]
    bucket_by: Annotated[
        str | None,
        Option(None, "The name of an input whose length varies, to batch similar lengths."),
    ]
    bucket_boundaries: Annotated[
        Sequence[int] | None, Option(None, "The increasing lengths at which a new bucket begins.")
    ]
    pad_values: Annotated[
        Mapping[str, Any] | None,
        Option(None, "By an input's name, what pads its shorter records, in place of 0."),
    ]
    max_bad_records: Annotated[
        int,
        Option(0, "How many unreadable records each split may leave out. A warning names them."),
    ]


class SourceOptions(Options, total=False):
    """Those of a source that has a schema of its own."""

    features: Annotated[
        Any,
        Option(
            None,
            "The features that ``transform`` returns, as ``(dtype, shape)`` or nested lists and "
            "dicts of those. Its records are then ``(features, labels)``.",
        ),
    ]
    labels: Annotated[Any, Option(None, "The same for the labels.")]
