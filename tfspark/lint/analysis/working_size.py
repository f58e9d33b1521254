"""Finds a batch size at which a failing op would pass, and where that size came from."""

from typing import NamedTuple

from tfspark.graph.symbolic.values import OpResult, Value
from tfspark.lint.analysis.batch_sweep import Failure
from tfspark.lint.analysis.flow import leaves
from tfspark.lint.analysis.origins import data_inputs

_MOST_TRIES = 8
_HIGHEST_RANK = 5


class WorkingSize(NamedTuple):
    rows: int
    source: OpResult  # the op that names the size, or the input that has it on another axis


def working_size(failure: Failure) -> WorkingSize | None:
    """Returns the first size that passes, among those that the op's operands have or name."""
    if failure.sweep.feeds.fixed_rows:
        return None
    numbers = [_numbers(value) for value in failure.operands]
    leading = [own[0] for own in numbers if own]
    tries = dict.fromkeys(leading + [n for own in numbers for n in own if n > 1])
    for rows in [n for n in tries if 0 < n != failure.ctx.rows][:_MOST_TRIES]:
        if failure.sweep.passes(failure, rows):
            source = _source(rows, failure)
            if rows > 1 or source.type == "Reshape":  # anything broadcasts against one row
                return WorkingSize(rows, source)
    return None


def _numbers(value: Value) -> list[int]:
    """Returns a tensor's sizes and, for a short integer vector, its elements too."""
    const = value.spec.const if value.dtype.startswith("int") else None
    if const is not None and len(const) <= _HIGHEST_RANK:
        return [number for number in (*const, *value.dims) if number is not None]
    return [size for size in value.dims if size is not None]


def _source(size: int, failure: Failure) -> OpResult:
    ctx = failure.ctx

    def names_it(op: OpResult) -> bool:
        target = op.inputs[1].spec.const if op.type == "Reshape" else None
        return target is not None and target[:1] == (size,)

    def carriers(op: OpResult) -> list[OpResult]:
        return [] if names_it(op) else [v.op for v in data_inputs(op) if size in v.dims[:2]]

    if names_it(failure.op):
        return failure.op
    having = [value for value in failure.operands if size in value.dims[:2]]
    starts = [value for value in having if not ctx.batch_axes(value)] or having
    sources = list(leaves((value.op for value in starts), carriers))
    inputs = [op for op in sources if op.node in ctx.feeds.inputs]
    return (inputs or sources or [failure.op])[0]
