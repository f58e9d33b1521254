"""The rules, one in each file. To add one, write its module here and list it in ``_IN_ORDER``.

A rule has a ``CODE``, a docstring that ``--explain`` prints, and some of these functions:

- ``explain(failure, sweep)`` returns the cause of an op that fails, or None. The first answer wins.
- ``check(ctx)`` yields the mistakes in a loss that runs.
- ``check_metric(ctx)`` yields those in the metrics, which are computed and not trained on.
- ``check_refused(ctx)`` yields, among ops that ran, the causes of the shape error that followed.
- ``check_keras(loss)`` yields those in the pairing of a Keras loss with the last layer.
"""

from __future__ import annotations

from collections.abc import Iterable
from importlib import import_module
from types import ModuleType

# Causes come before their symptoms.
_IN_ORDER = (
    "bare_squeeze",
    "single_class",
    "over_batch_axis",
    "batch_reduced_early",
    "label_encoding",
    "flatten_size",
    "logits_labels_rank",
    "batch_axis_misaligned",
    "fixed_batch_size",
    "logits_labels_classes",
    "length_mismatch",
    "logits_labels_rows",
    "id_out_of_range",
    "shape_mismatch",
    "cross_record_broadcast",
    "batch_scrambled",
    "reshape_as_transpose",
    "reduced_axis_misaligned",
    "softmax_axis",
    "norm_axis",
    "target_broadcast",
    "flat_index",
    "masked_rows",
    "batch_as_sequence",
    "swapped_arguments",
    "squashed_logits",
    "logits_as_probabilities",
    "activation_mismatch",
    "no_gradient",
    "loss_not_scalar",
    "unfed_placeholder",
    "py_func",
    "unsigned_wrap",
    "build_error",
)
_MODULES = [import_module(f"{__name__}.{name}") for name in _IN_ORDER]
RULES: dict[str, ModuleType] = {rule.CODE: rule for rule in _MODULES}


# Only training on Spark needs a scalar loss and a graph that can be serialized.
ABOUT_SPARK = frozenset({"loss-not-scalar", "py-func"})
# These mistakes show only at some batch sizes, which may never occur.
ABOUT_BATCH_SIZES = frozenset({"bare-squeeze", "fixed-batch-size"})
# These need the real labels, and these the real sizes, which a stand-in does not have.
ABOUT_LABELS = frozenset(
    {"id-out-of-range", "label-encoding", "target-broadcast", "unsigned-wrap"}
    | {"logits-labels-classes", "logits-labels-rank", "logits-labels-rows"}
)
ABOUT_SIZES = frozenset(
    {"batch-axis-misaligned", "build-error", "flatten-size", "length-mismatch", "shape-mismatch"}
)
# These may be no mistakes if the inputs have different numbers of rows.
ABOUT_ROW_COUNTS = frozenset({"batch-axis-misaligned", "logits-labels-rows", "shape-mismatch"})
# These may be no mistakes if the inputs are time-major.
ABOUT_AXIS_ORDER = ABOUT_ROW_COUNTS | {
    "batch-as-sequence",
    "batch-reduced-early",
    "over-batch-axis",
}
# These mistakes do no harm in a batch of one record.
ABOUT_OTHER_RECORDS = frozenset(
    {"batch-reduced-early", "batch-scrambled", "cross-record-broadcast", "flat-index"}
    | {"batch-as-sequence", "masked-rows", "over-batch-axis", "reduced-axis-misaligned"}
)
# ``check_keras`` names these mistakes better than ``check`` can.
ABOUT_KERAS_LOSSES = frozenset(code for code, rule in RULES.items() if hasattr(rule, "check_keras"))


def checked_codes(codes: Iterable[str]) -> frozenset[str]:
    listed = frozenset([codes] if isinstance(codes, str) else codes)
    if unknown := sorted(map(repr, listed - RULES.keys())):
        raise ValueError(
            f"unknown finding code {', '.join(unknown)}; the codes are {', '.join(sorted(RULES))}"
        )
    return listed
