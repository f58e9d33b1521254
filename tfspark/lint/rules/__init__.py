"""The rules, one a file. Each has a ``CODE``, and a docstring that ``--explain`` prints.

A rule may have ``explain(failure, survey)``, which names the cause of an op that fails or returns
None; the first in ``RULES`` to answer wins. It may have ``check(view)``, which looks for a mistake
that runs.
"""

from __future__ import annotations

from types import ModuleType

from tfspark.lint.rules import (
    logits_labels_rank,
    shape_mismatch,
    unfed_placeholder,
)

_IN_ORDER = (
    logits_labels_rank,
    shape_mismatch,
    unfed_placeholder,
)
RULES: dict[str, ModuleType] = {rule.CODE: rule for rule in _IN_ORDER}
