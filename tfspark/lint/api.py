"""The checker's entry points. They import TensorFlow when called, not before."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tfspark.errors import ShapeError
from tfspark.graph.garbage_collection import rare_collections
from tfspark.lint.findings import Finding
from tfspark.lint.rules import checked_codes
from tfspark.log import warn


def check_shapes(
    loss: Any,
    *,
    sample: tuple[Any, ...] | None = None,
    batch_sizes: Iterable[int] | None = None,
    ignore: Iterable[str] = (),
) -> list[Finding]:
    """Finds mistakes in a loss graph or in a compiled Keras model, without training it.

    Args:
        loss: A tensor of a graph, or a compiled Keras model. A model that is not built gets built.
        sample: For a model, a batch as ``fit`` takes it: ``(x, y)`` or ``(x, y, sample_weight)``.
        batch_sizes: The sizes that the graph must accept. By default it must accept every size.
        ignore: The codes of findings to leave out.

    Returns:
        The findings, errors first.

    Example:
        >>> import keras, numpy as np
        >>> from tfspark import check_shapes
        >>> model = keras.Sequential([keras.layers.Dense(3, activation="softmax")])
        >>> model.compile("adam", "categorical_crossentropy")
        >>> x, ids = np.ones((8, 4)), np.arange(8) % 3
        >>> [finding.code for finding in check_shapes(model, sample=(x, ids))]
        ['label-encoding']
    """
    from tfspark.lint.checker import check_unfed
    from tfspark.lint.keras.checking import check_sample, package_of

    ignored = checked_codes(ignore)
    sizes = None if batch_sizes is None else checked_sizes(batch_sizes)
    if package_of(loss):
        return check_sample(loss, sample, sizes, ignored)
    if sample is not None:
        raise TypeError(f"sample= goes with a Keras model, not with a {type(loss).__name__}")
    with rare_collections():
        return check_unfed(_read_loss(loss), sizes, ignored)


def preflight(
    loss: Any, *, batch_sizes: Iterable[int], ignore: Iterable[str] = (), **feeds: Any
) -> None:
    """Raises the errors of ``training_findings`` as a ShapeError, and issues its warnings."""
    ignored, sizes = checked_codes(ignore), checked_sizes(batch_sizes)
    try:
        findings = training_findings(loss, batch_sizes=sizes, ignore=ignored, **feeds)
    except Exception as error:  # a defect in the checker must not keep a sound graph from training
        warn(f"the graph's shapes were not checked, because the checker failed: {error!r}")
        return
    for finding in findings:
        if finding.severity == "warning":
            warn(str(finding))
    if errors := [finding for finding in findings if finding.severity == "error"]:
        raise ShapeError(errors)


def training_findings(
    loss: Any,
    *,
    inputs: Sequence[Any],
    constants: Mapping[Any, Any],
    batch_sizes: Iterable[int],
    ignore: Iterable[str] = (),
) -> list[Finding]:
    """Returns the findings for training that feeds records to ``inputs``, and ``constants``.

    ``batch_sizes`` are a worker's rows in a full batch. Any smaller size may occur too, but the
    run fills a short batch that the graph cannot take, so failing on one is only a warning.
    """
    from tfspark.graph.symbolic.feeds import given_feeds
    from tfspark.lint.checker import check

    ignored, sizes = checked_codes(ignore), checked_sizes(batch_sizes)
    with rare_collections():
        graph = _read_loss(loss)
        feeds = given_feeds(graph, inputs, constants)
        return check(graph, feeds, sizes, ignored, fills_batches=True)


def runs_at(
    fetches: Any, rows: int, *, inputs: Sequence[Any], constants: Mapping[Any, Any]
) -> bool:
    """Returns False only if evaluating these tensors or ops on ``rows`` records certainly fails."""
    import tensorflow as tf

    from tfspark.graph.symbolic.feeds import given_feeds
    from tfspark.graph.symbolic.interpreter import Interpreter
    from tfspark.graph.symbolic.live import read_live

    flat = [
        fetch.op if isinstance(fetch, tf.Variable) else fetch
        for fetch in tf.nest.flatten(fetches, expand_composites=True)
        if fetch is not None
    ]
    if not flat:
        return True
    graph = read_live(flat)
    feeds = given_feeds(graph, inputs, constants)
    if feeds.fixed_rows not in (None, rows):
        return False
    return not Interpreter(graph).run(rows, feeds.at(rows)).certain


def checked_sizes(batch_sizes: Iterable[int]) -> list[int]:
    sizes = list(batch_sizes) if isinstance(batch_sizes, Iterable) else []
    if not sizes or not all(isinstance(size, numbers.Integral) and size > 0 for size in sizes):
        raise ValueError(
            f"batch_sizes must list positive whole numbers, such as [32], not {batch_sizes!r}"
        )
    return [int(size) for size in sizes]


def _read_loss(loss: Any) -> Any:
    import tensorflow as tf

    from tfspark.graph.symbolic.live import read_live

    if not tf.is_symbolic_tensor(loss):
        raise TypeError(
            f"the loss must be a tensor of a TensorFlow graph, not {type(loss).__name__}; "
            "build it from placeholders, inside `with tf.Graph().as_default():`"
        )
    return read_live([loss])
