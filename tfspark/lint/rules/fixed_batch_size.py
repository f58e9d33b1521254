"""The graph names a batch size, so it fails on any other.

Each worker gets only its share of a batch, and an epoch's last batch may be short. `TFOptimizer`
refuses a graph that fails on a worker's full share, and fills the short batches of one that takes
it.

Bad:
    state = cell.zero_state(32, tf.float32)

Good:
    state = cell.zero_state(tf.shape(x)[0], tf.float32)
"""

from tfspark.graph import op_types as kinds
from tfspark.graph.symbolic.values import OpResult
from tfspark.lint.analysis.batch_sweep import Failure
from tfspark.lint.analysis.formatting import place
from tfspark.lint.analysis.working_size import working_size
from tfspark.lint.edits import Edit, assigned_name, find_call, first_parameter, module_name
from tfspark.lint.rules import fixes
from tfspark.lint.rules.problem import Problem, Rewrite


def explain(failure: Failure) -> Problem | None:
    found = working_size(failure)
    if found is None:
        return None
    (size, op), sweep = found, failure.sweep
    rewrites: list[Rewrite] = []
    edits: list[Edit] = []
    if sweep.passes(failure, size + 1) and sweep.passes(failure, 2 * size + 1):
        if size > 1 and sweep.passes(failure, size - 1):
            return None
        message = f"the graph needs a batch of at least {size}"
        fix = f"cap the {size} at the number of rows that the batch has"
    elif sweep.passes(failure, 2 * size):
        message = f"the graph works only for a batch size that is a multiple of {size}"
        fix = f"make each worker's share of the batch a multiple of {size}, or group within records"
    else:
        message, fix = f"the graph fixes the batch size at {size}", _advice(op, size)
        rewrites, edits = (
            _inferred(op, size) if op.type == "Reshape" else ([], _measured(op, failure))
        )
    same_line = op.call_site.line == failure.op.call_site.line
    return Problem(
        op,
        message,
        fix,
        failure.by_name,
        notes=[] if same_line else [f"the op that fails is made {place(failure.op)}"],
        cause=(__name__, size),
        rewrites=rewrites,
        edits=edits,
    )


def _inferred(reshape: OpResult, size: int) -> tuple[list[Rewrite], list[Edit]]:
    """Returns the fix that lets a reshape infer the batch size."""
    target = reshape.inputs[1].spec.const
    if not target or -1 in target or None in target or size not in target:
        return [], []
    at = target.index(size)
    code = f"tf.reshape(input, {[*target[:at], -1, *target[at + 1 :]]})"
    rewrite = Rewrite(code, names={"input": reshape.inputs[0]})
    return [rewrite], fixes.set_reshape_size(reshape, at, "-1")


def _measured(op: OpResult, failure: Failure) -> list[Edit]:
    """Returns the edit that takes the first size of noise or of a state from a batch."""
    line, ctx = op.call_site.line, failure.ctx
    call = find_call(line, r"(random_|truncated_)?(normal|uniform)|zeros|ones|fill")
    sizes = call and call.argument(0, "shape")
    first = sizes and sizes.argument(0)
    if not first or line is None:
        return []
    inputs = [node.line for node in ctx.feeds.inputs if node.line and node.line != line]
    batch = first_parameter(line) or next(filter(None, map(assigned_name, inputs)), None)
    tensorflow, keras = module_name(line, "tensorflow"), module_name(line, "keras")
    module = tensorflow or (keras and f"{keras}.ops")
    return first.replaced(f"{module}.shape({batch})[0]") if batch and module else []


def _advice(op: OpResult, size: int) -> str:
    if op.type in kinds.VARIABLES:
        return f"leave the {size} out of its shape, and let it broadcast over the batch"
    if op.type in kinds.PLACEHOLDERS:
        return f"give the placeholder None in place of {size}"
    return f"take the batch size from an input's dynamic shape, in place of {size}"
