"""Checks a compiled Keras model on a batch that is made from its inputs and its loss."""

import re
from typing import Any

import numpy as np
import tensorflow as tf

from tfspark.lint.findings import Finding
from tfspark.lint.keras.checking import StepCheck
from tfspark.lint.rules import ABOUT_LABELS
from tfspark.lint.scripts.script_run import ScriptRun
from tfspark.lint.stand_ins.unknown import SIZE

_ROWS = 5
_INPUTS = ("input", "inputs")  # only the first keeps a dictionary, and a Sequential may lack it
_RECORDS = {  # by the first layer that says what it takes
    r"Conv3D|ConvLSTM2D": (SIZE, SIZE, SIZE, 3),
    r"Conv2D|Rescaling|Random[A-Z]|applications": (SIZE, SIZE, 3),
    r"Conv1D|LSTM|GRU|RNN|Bidirectional|Attention": (SIZE, SIZE),
    r"TextVectorization": (1,),
    r"Embedding|Dense|$": (SIZE,),
}


def likely_record(layers: str) -> tuple[int, ...]:
    """Returns a record's shape for a model, given a text that names its layers in order."""
    found = ((re.search(pattern, layers), shape) for pattern, shape in _RECORDS.items())
    return min((match.start(), shape) for match, shape in found if match)[1]


def check_compiled(model: Any, run: ScriptRun) -> None:
    def find() -> list[Finding]:
        """Returns the findings of the batch that suits the model best."""
        found, why = [], ""
        for number in range(3):
            try:
                batch = _batch(model, number, run)
                found.append(StepCheck(model, "train_step", batch).run([_ROWS], run.ignore))
            except Exception as error:
                why = why or str(error)
            if found and not (found[-1] and _has_own_loss(model)):
                break
        failed = [Finding("build-error", "error", why, None, None, "")]
        if not found:
            run.guess()
        return min(found, key=lambda each: (any(map(run.doubts, each)), len(each)), default=failed)

    if getattr(model, "optimizer", None) is not None:
        run.unchecked |= ABOUT_LABELS
        run.check((model, model.optimizer), find)
        run.skipped_steps += 1


def _has_own_loss(model: Any) -> bool:
    """Returns whether the user's own code says what the labels must be."""
    parts = [*tf.nest.flatten(model.loss), model.train_step, model.compute_loss]
    return any("keras." not in getattr(part, "__module__", "keras.") for part in parts)


def _batch(model: Any, number: int, run: ScriptRun) -> Any:
    """Makes the labels suit the loss. The later tries make them a column of ids, then a vector."""
    declared = (getattr(m, name, None) for m in (model, *model.layers[:1]) for name in _INPUTS)
    if (inputs := next((each for each in declared if each is not None), None)) is None:
        kinds = " ".join(type(layer).__name__ for layer in model._flatten_layers())
        dtype = "string" if "TextVectorization" in kinds else "float32"
        inputs = tf.TensorSpec((None, *likely_record(kinds)), dtype)
    if _has_own_loss(model) or isinstance(inputs, tf.TensorSpec):
        run.guess()
    x = tf.nest.map_structure(_filled, inputs)
    x = x[0] if isinstance(x, list) and len(x) == 1 else x
    if not model.loss:
        return x if not number else (x, np.zeros((_ROWS, 1)[:number], "int64"))
    outputs = model(tf.nest.map_structure(tf.constant, x))
    names = sorted(outputs) if isinstance(outputs, dict) else getattr(model, "output_names", None)
    labels = []
    for at, output in enumerate(tf.nest.flatten(outputs)):
        loss = model.loss.get(names[at]) if names and isinstance(model.loss, dict) else model.loss
        loss = loss[at] if isinstance(loss, list | tuple) else loss
        shape = output.shape[: -1 if "sparse" in str(loss).lower() else None]
        labels.append(np.zeros((shape, (_ROWS, 1), (_ROWS,))[number], "float32"))
    if names and isinstance(model.loss, dict):
        return x, dict(zip(names, labels, strict=True))
    return x, tf.nest.pack_sequence_as(outputs, labels)


def _filled(declared: Any) -> np.ndarray:
    shape = (_ROWS, *(size or SIZE for size in declared.shape[1:]))
    dtype = tf.as_dtype(declared.dtype)
    return np.full(shape, "0" if dtype == tf.string else 0, dtype.as_numpy_dtype)
