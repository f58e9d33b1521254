"""Turns a model's outputs into the columns that Spark's evaluators expect."""

from typing import Any

import tensorflow.compat.v1 as tf

TASKS = ("auto", "classification", "regression")
#: The params that name the columns, which are the keys of ``columns``.
PREDICTION, PROBABILITY, RAW = "predictionCol", "probabilityCol", "rawPredictionCol"


def columns(task: str, loss: Any, outputs: Any) -> dict[str, Any]:
    """Return each output column's tensor, given the ``loss`` that the model was compiled with."""
    flat = tf.nest.flatten(outputs)
    is_matrix = len(flat) == 1 and flat[0].shape.rank in (1, 2)
    if task == "classification" and not is_matrix:
        raise ValueError("task='classification' needs one output, with a score for each class")
    if not is_matrix:
        return {PREDICTION: outputs}
    with flat[0].graph.as_default():
        scores = tf.cast(flat[0] if flat[0].shape.rank == 2 else flat[0][:, None], tf.float64)
        is_single = scores.shape.as_list()[1] == 1
        loss = next(iter(tf.nest.flatten(loss)), None)
        name = str(getattr(loss, "__name__", type(loss).__name__ if callable(loss) else loss))
        # Binary cross-entropy over several outputs means several labels a row, not one class.
        picks_one = _is_cross_entropy(name) and (is_single or "categorical" in name.lower())
        if task == "regression" or (task == "auto" and not picks_one):
            return {PREDICTION: scores[:, 0] if is_single else scores}
        # Keras's losses reach behind a last softmax or sigmoid, even with from_logits.
        is_squashed = _last_op(flat[0]) in ("Softmax", "Sigmoid")
        if _takes_logits(loss) and not is_squashed:
            raw = tf.concat([-scores, scores], 1) if is_single else scores
            probability = tf.sigmoid(raw) if is_single else tf.nn.softmax(raw)
        else:
            if not is_squashed:
                _require_probabilities(loss, name)
            raw = probability = tf.concat([1 - scores, scores], 1) if is_single else scores
        best = tf.cast(tf.argmax(probability, 1), tf.float64)
        return {RAW: raw, PROBABILITY: probability, PREDICTION: best}


def _takes_logits(loss: Any) -> bool:
    """Some of Keras's losses keep that argument only in their config."""
    config = loss.get_config() if hasattr(loss, "get_config") else {}
    return getattr(loss, "from_logits", config.get("from_logits", False))


def _last_op(output: tf.Tensor) -> str:
    while output.op.type in ("Identity", "Cast", "Reshape", "Squeeze"):
        output = output.op.inputs[0]
    return output.op.type


def _require_probabilities(loss: Any, name: str) -> None:
    package = getattr(loss, "__module__", "keras").partition(".")[0]
    if package not in ("keras", "tf_keras") or not _is_cross_entropy(name):
        raise ValueError(
            f"the loss {name!r} does not say whether the model's outputs are probabilities or "
            "logits; end the model with a softmax or a sigmoid, give the loss an attribute "
            "from_logits=True, or use task='regression' to get the outputs as they are"
        )


def _is_cross_entropy(name: str) -> bool:
    return any(word in name.lower() for word in ("crossentropy", "bce"))
