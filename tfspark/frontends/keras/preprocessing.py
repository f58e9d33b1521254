"""Finds what a model overrides in ``fit``, ``evaluate`` and ``predict``, and in their steps.

A KerasHub task overrides all three methods to map ``preprocess_samples`` over the batches, which
tfspark traces along with the step. Any other override of them is refused.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.errors import TrainingError
from tfspark.frontends.keras.adapters import KerasAdapter
from tfspark.graph.per_record import per_record
from tfspark.graph.tracing import with_autograph

STEPS = {"fit": "train_step", "evaluate": "test_step", "predict": "predict_step"}
_HOOK = "preprocess_samples"


def overrides_step(adapter: KerasAdapter, method: str) -> str | None:
    """The name of the class that overrides the step of 'fit', 'evaluate' or 'predict', if any."""
    return adapter.overrider(STEPS[method])


def refuse_overrides(adapter: KerasAdapter, method: str) -> None:
    """Raise if the model overrides a part of ``method`` that tfspark does not call."""
    step = STEPS[method]
    if not adapter.is_eager and (owner := overrides_step(adapter, method)):
        raise TrainingError(
            f"{owner} overrides {step}, which tf-keras does not call in graph mode; build the "
            "model in eager mode"
        )
    for name in (f"make_{step.removesuffix('step')}function", method):
        skipped = _pipeline_class(adapter.model) if name == method else None
        if owner := adapter.overrider(name, skipped=skipped):
            raise TrainingError(
                f"{owner} overrides {name}, which tfspark does not call; move that logic into "
                f"{step}"
            )
    if adapter.model.run_eagerly and _has_custom_code(adapter):
        raise TrainingError(
            "the model has run_eagerly=True, but the workers run a trace of it, so its Python code "
            "runs only once; keep what changes in variables, and compile with run_eagerly=False"
        )


def _has_custom_code(adapter: KerasAdapter) -> bool:
    parts = [*adapter.layers(), *adapter.leaf_metrics()]
    functions = [each.function for each in parts if type(each).__name__ == "Lambda"]
    is_patched = adapter.overrider(*STEPS.values())
    return any([is_patched, adapter.has_custom_loss(), *map(adapter.is_custom, parts + functions)])


def has_preprocessor(model: Any, method: str) -> bool:
    """Whether that method takes raw records, which need not fit the model's declared inputs."""
    pipeline = _pipeline_class(model)
    if pipeline is None or method not in vars(pipeline):
        return False
    # KerasHub's own hook passes the batch through when the task has no preprocessor.
    return not _is_built_in(model) or getattr(model, "preprocessor", None) is not None


def interface(model: Any, method: str) -> Any:
    """Return the model, or a stand-in for it, whose inputs the records are matched to.

    A model with a preprocessor declares the preprocessor's outputs as inputs, not the records.
    """
    if not has_preprocessor(model, method):
        return model
    return SimpleNamespace(inputs=None, outputs=getattr(model, "outputs", None))


def preprocess(model: Any, x: Any, y: Any = None, weights: Any = None) -> tuple[Any, Any, Any]:
    """The features, labels and sample weights that the model's step gets for a raw batch."""
    # To a KerasHub layer a list is one array, and a tuple is several inputs.
    batch = (tuple(part) if isinstance(part, list) else part for part in (x, y, weights))
    hook = with_autograph(getattr(model, _HOOK))  # as tf.data runs it
    is_text = all(each.dtype == tf.string for each in tf.nest.flatten(x))
    result = per_record(hook, *batch) if is_text and _is_stock(model) else hook(*batch)
    parts = tuple(result) if isinstance(result, tuple | list) else (result,)
    if not 1 <= len(parts) <= 3:
        raise ValueError(
            f"{_HOOK} returned {len(parts)} parts; return x, (x, y) or (x, y, sample_weight)"
        )
    x, y, weights = (*parts, None, None)[:3]
    return x, y, weights


def _is_built_in(model: Any) -> bool:
    return getattr(model, _HOOK).__module__.partition(".")[0] == "keras_hub"


def _is_stock(model: Any) -> bool:
    kind = type(getattr(model, "preprocessor", None))
    return _is_built_in(model) and kind.__module__.partition(".")[0] == "keras_hub"


def _pipeline_class(model: Any) -> type | None:
    """The base class that introduces the hook, as KerasHub's ``PipelineModel`` does."""
    return next((kind for kind in reversed(type(model).__mro__) if _HOOK in vars(kind)), None)
