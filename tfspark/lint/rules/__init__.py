"""The rules, one a file. Each has a ``CODE``, and a docstring that ``--explain`` prints.

A rule may have ``explain(failure, survey)``, which names the cause of an op that fails or returns
None; the first in ``RULES`` to answer wins. It may have ``check(view)``, which looks for a mistake
that runs.
"""

from __future__ import annotations

from collections.abc import Iterable
from types import ModuleType

from tfspark.lint.rules import (
    bare_squeeze,
    batch_as_sequence,
    batch_axis_misaligned,
    batch_reduced_early,
    batch_scrambled,
    build_error,
    cross_record_broadcast,
    fixed_batch_size,
    flatten_size,
    label_encoding,
    length_mismatch,
    logits_as_probabilities,
    logits_labels_classes,
    logits_labels_rank,
    logits_labels_rows,
    loss_not_scalar,
    no_gradient,
    over_batch_axis,
    py_func,
    shape_mismatch,
    single_class,
    squashed_logits,
    swapped_arguments,
    unfed_placeholder,
    unsigned_wrap,
)

# Causes come before their symptoms.
_IN_ORDER = (
    bare_squeeze,
    single_class,
    over_batch_axis,
    batch_reduced_early,
    label_encoding,
    flatten_size,
    logits_labels_rank,
    batch_axis_misaligned,
    fixed_batch_size,
    logits_labels_classes,
    length_mismatch,
    logits_labels_rows,
    shape_mismatch,
    cross_record_broadcast,
    batch_scrambled,
    batch_as_sequence,
    swapped_arguments,
    squashed_logits,
    logits_as_probabilities,
    no_gradient,
    loss_not_scalar,
    unfed_placeholder,
    py_func,
    unsigned_wrap,
    build_error,
)
RULES: dict[str, ModuleType] = {rule.CODE: rule for rule in _IN_ORDER}


def checked_codes(codes: Iterable[str]) -> frozenset[str]:
    listed = frozenset([codes] if isinstance(codes, str) else codes)
    if unknown := sorted(map(repr, listed - RULES.keys())):
        raise ValueError(
            f"unknown finding code {', '.join(unknown)}; the codes are {', '.join(sorted(RULES))}"
        )
    return listed
