"""The graph names a batch size, so it fails on any other.

Each worker gets only its share of a batch, and an epoch's last batch may be short. `TFOptimizer`
refuses a graph that fails on a worker's full share, and fills the short batches of one that takes
it.

Bad:
    state = cell.zero_state(32, tf.float32)

Good:
    state = cell.zero_state(tf.shape(x)[0], tf.float32)
"""

from __future__ import annotations

from tfspark.lint.analysis.origins import data_inputs
from tfspark.lint.analysis.survey import Failure, Survey
from tfspark.lint.analysis.wording import named, place
from tfspark.lint.infer.values import Step, Value, upstream
from tfspark.lint.rules.problem import Problem

CODE = "fixed-batch-size"

_MOST_TRIES = 8


def explain(failure: Failure, survey: Survey) -> Problem | None:
    size = None if survey.feeds.fixed_rows else _working_size(failure, survey)
    if size is None:
        return None
    step = _source(size, failure)
    multiples = _passes(failure, survey, 2 * size) and _passes(failure, survey, 3 * size)
    if multiples and not survey.runs(survey.general.rows):
        message = f"the graph works only for a batch size that is a multiple of {size}"
        fix = f"make each worker's share of the batch a multiple of {size}, or group within records"
    elif multiples:
        return None
    else:
        message = f"the graph fixes the batch size at {size}"
        target = step.inputs[1].spec.const if step.op == "Reshape" else None
        if target and -1 not in target and None not in target and size in target:
            at = target.index(size)
            fix = f"let the reshape infer it: {[*target[:at], -1, *target[at + 1 :]]}"
        elif step.op in ("Variable", "VariableV2", "VarHandleOp", "Placeholder"):
            fix = f"leave the {size} out of its shape, and let it broadcast over the batch"
        else:
            fix = f"write tf.shape(x)[0], where x is an input, in place of {size}"
    same_line = step.maker.line == failure.step.maker.line
    return Problem(
        step,
        message,
        fix,
        failure.loss.operands if failure.loss else named(failure.tensors),
        notes=[] if same_line else [f"the op that fails is made {place(failure.step)}"],
    )


def _numbers(value: Value) -> list[int]:
    const = value.spec.const if (value.spec.dtype or "").startswith("int") else None
    return [number for number in const or value.dims if number is not None]


def _working_size(failure: Failure, survey: Survey) -> int | None:
    """A size among those at the failing op with which it passes."""
    rows = failure.view.rows
    numbers = [n for value in failure.operands for n in _numbers(value) if n > 0 and n != rows]
    leading = [n for value in failure.operands for n in _numbers(value)[:1] if n in numbers]
    tries = [n for n in dict.fromkeys(leading + numbers) if n > 1 or n in leading]
    sizes = (n for n in tries[:_MOST_TRIES] if _passes(failure, survey, n))
    # Any size at all broadcasts against a batch of one, so that proves nothing.
    return next((n for n in sizes if n > 1 or _source(n, failure).op == "Reshape"), None)


def _passes(failure: Failure, survey: Survey, rows: int) -> bool:
    twin = survey.unkept(rows, None).twin(failure.step, failure.view)
    return twin is not None and not twin.failures


def _source(size: int, failure: Failure) -> Step:
    """The step that brought the size into the graph."""

    def carriers(step: Step) -> list[Value]:
        return [value for value in data_inputs(step) if size in value.dims[:2]]

    starts = [value.step for value in failure.operands if size in value.dims[:2]]
    sources = (step for step in upstream(starts, carriers) if not carriers(step))
    return next(sources, failure.step)
