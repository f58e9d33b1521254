"""Defines what a rule returns. The checker adds the code, the user's line and the shapes."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from tfspark.graph.symbolic.values import OpResult, Value
from tfspark.lint.edits import Edit
from tfspark.lint.findings import Severity
from tfspark.tracebacks import SourceLine


@dataclass(frozen=True)
class Rewrite:
    """Code to stand in for an op's result. The help offers it only if the graph then passes.

    By default the op is the problem's, and the code mentions the problem's operands.
    """

    code: str
    operand: Value | None = None  # if given, the op's library call gets the code in place of this
    op: OpResult | None = None
    names: dict[str, Value] | None = None  # the tensors that the code mentions


@dataclass(frozen=True)
class Problem:
    op: OpResult  # the finding points at this op's line
    message: str
    help: str  # advice in words
    operands: dict[str, Value] = field(default_factory=dict)
    severity: Severity = "warning"  # for a failure, the sizes at which it occurs decide
    notes: Sequence[str] = ()
    cause: Hashable = None  # problems with one cause become one finding; by default, the node
    rewrites: Sequence[Rewrite] = ()  # these fix the graph together
    edits: Sequence[Edit] = ()  # these fix the source, where only one fix is plausible


@dataclass(frozen=True)
class KerasProblem:
    """A mistake in the pairing of a Keras loss with a model's last layer."""

    line: SourceLine
    message: str
    help: str
    severity: Severity = "warning"
    edits: Sequence[Edit] = ()
