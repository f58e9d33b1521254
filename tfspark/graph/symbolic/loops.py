"""Follows ``while_loop`` in both control-flow versions.

A loop is unrolled while its condition is known and a budget lasts. After that, whatever changes
from turn to turn becomes unknown, until nothing changes any more.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tfspark.graph.symbolic.nodes import Node
from tfspark.graph.symbolic.recorder import Frame, Recorder
from tfspark.graph.symbolic.schedule import NEXT, WhileFrame
from tfspark.graph.symbolic.values import OpResult, Spec, Value

_OPS_PER_LOOP = 2_000
_OPS_PER_RUN = 6_000

# A turn takes the loop variables, its number and the ops that it waits for. It returns the
# condition and, unless that is false, the next loop variables.
Outcome = tuple[Value | None, list[Value] | None]
Turn = Callable[[list[Value], int, Sequence[OpResult]], Outcome]
Call = Callable[..., list[Value] | None]  # inlines a function


def run_while(
    walk: Recorder, call: Call, node: Node, inputs: list[Value], after: list[OpResult], frame: Frame
) -> list[Value] | None:
    """Runs a TF 2 loop. Returns its results, then a value that stands for its effects."""

    def turn(state: list[Value], number: int, gates: Sequence[OpResult]) -> Outcome:
        gates = [*gates, state[-1].op]
        tested = call(node, node.attr("cond"), state[:-1], frame, gates, number)
        walk.conditions.setdefault(node, []).extend((tested or [])[:1])
        if tested is None or tested[0].scalar is False:
            return tested[0] if tested else None, None
        gates = [*gates, tested[0].op]
        return tested[0], call(node, node.attr("body"), state[:-1], frame, gates, number)

    start = walk.add(node, "NoOp", [], [Spec()], frame, after).outputs[0]
    return _iterate(walk, node, [*inputs, start], turn, frame)


def run_frame(
    walk: Recorder, evaluate: Callable[..., None], loop: WhileFrame, frame: Frame
) -> None:
    """Runs a TF 1 loop, and sets its Exit nodes. They get no value in a branch not taken."""
    for node in loop.exits:
        frame.done[node] = None
    # The back edge is each Merge's NextIteration input; the other input enters the loop.
    edges = [sorted(node.inputs, key=lambda edge: edge[0].type in NEXT) for node in loop.merges]
    start = [value for entry, _ in edges if (value := walk.read(entry, frame))]
    condition = loop.condition
    if condition is None or len(start) < len(edges):
        return

    def turn(state: list[Value], number: int, gates: Sequence[OpResult]) -> Outcome:
        inner = replace(
            frame, scope=(*frame.scope, loop, number), waits_for=(*frame.waits_for, *gates)
        )
        for merge, value in zip(loop.merges, state, strict=True):
            walk.set(merge, [value], inner)
        evaluate(loop.body, inner)
        following = [sent for _, back in edges if (sent := walk.read(back, inner))]
        return walk.read((condition, 0), inner), following if len(following) == len(state) else None

    final = _iterate(walk, condition, start, turn, frame)
    values = dict(zip(loop.merges, final or (), strict=False))
    for node in loop.exits:
        merge = node.inputs[0][0].inputs[0][0]
        if merge in values:
            walk.set(node, [walk.forward(node, values[merge], frame)], frame)
        else:
            walk.set(node, walk.add(node, "Unknown", start, [Spec()], frame).outputs, frame)


def _iterate(
    walk: Recorder, node: Node, state: list[Value], turn: Turn, frame: Frame
) -> list[Value] | None:
    """Returns the final loop variables, or None if the loop cannot be followed."""
    failed_before = any(value.op.failures for value in state)
    began, number = len(walk.ops), 0
    while True:
        before = len(walk.ops)
        condition, following = turn(state, number, ())
        if following is None:
            return state if condition is not None and condition.scalar is False else None
        assert condition is not None
        # A first turn counts as certain even under an unknown condition: loops are made to run.
        sure = condition.scalar is True or number == 0
        if not sure:
            for op in walk.ops[before:]:
                op.guards |= {(condition, 1)}
        elif not failed_before and any(value.op.failures for value in following):
            return following
        number += 1
        walk.unrolled += len(walk.ops) - before
        spent = len(walk.ops) - began > _OPS_PER_LOOP or walk.unrolled > _OPS_PER_RUN
        if condition.scalar is None:
            state = [walk.merge(node, pair, frame) for pair in zip(state, following, strict=True)]
            break
        state = following
        if spent:
            break

    gate = walk.add(node, "NoOp", [], [], frame, guard=(condition, 1))
    while True:  # this ends, because each round but the last makes a size unknown
        condition, following = turn(state, number, [gate])
        if following is None:
            return state
        merged = [walk.merge(node, pair, frame) for pair in zip(state, following, strict=True)]
        if [value.spec for value in merged] == [value.spec for value in state]:
            return merged
        state, number = merged, number + 1
