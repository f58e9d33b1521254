"""The rules, one in each file. To add one, write its module here and list it in ``_IN_ORDER``.

A rule is named after its code. It has a docstring that ``--explain`` prints, and some of these:

- ``explain(failure)`` returns the cause of an op that fails, or None. The first answer wins.
- ``check(ctx)`` yields the mistakes in a loss that runs.
- ``check_metric(ctx)`` yields those in the metrics, which are computed and not trained on.
- ``check_refused(ctx)`` yields, among ops that ran, the causes of the shape error that followed.
- ``check_keras(loss)`` yields those in the pairing of a Keras loss with the last layer.
"""

from collections.abc import Iterable
from importlib import import_module

# Causes come before their symptoms.
_IN_ORDER = (
    "bare-squeeze",
    "single-class",
    "over-batch-axis",
    "batch-reduced-early",
    "label-encoding",
    "flatten-size",
    "logits-labels-rank",
    "batch-axis-misaligned",
    "fixed-batch-size",
    "logits-labels-classes",
    "length-mismatch",
    "logits-labels-rows",
    "id-out-of-range",
    "shape-mismatch",
    "cross-record-broadcast",
    "batch-scrambled",
    "reshape-as-transpose",
    "reduced-axis-misaligned",
    "softmax-axis",
    "norm-axis",
    "target-broadcast",
    "flat-index",
    "masked-rows",
    "batch-as-sequence",
    "swapped-arguments",
    "squashed-logits",
    "logits-as-probabilities",
    "activation-mismatch",
    "no-gradient",
    "loss-not-scalar",
    "unfed-placeholder",
    "py-func",
    "unsigned-wrap",
    "build-error",
)
RULES = {code: import_module(f"{__name__}.{code.replace('-', '_')}") for code in _IN_ORDER}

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
