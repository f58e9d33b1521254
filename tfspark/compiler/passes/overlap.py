"""Makes a step send gradients during its backward pass, and await weights in its forward pass."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tfspark.compiler.program import Program, local_results
from tfspark.compiler.step_spec import (
    Bucket,
    GradientExchange,
    ReceiveWeights,
    SendBucket,
    Stage,
    WeightExchange,
)
from tfspark.graph.node_index import reachable
from tfspark.graph.op_types import SWITCHES

_COSTLY = ("MatMul", "Conv", "Einsum")  # parts of the types of the ops that fill a backward pass


def overlap_exchanges(program: Program) -> Program:
    return _Overlap(program).program()


class _Overlap:
    def __init__(self, program: Program) -> None:
        self._program, self._graph, self._calls = program, program.graph, dict(program.calls)
        # TensorFlow 1's loops and branches forbid most control edges, so they keep their own order.
        self._can_order = not any(node.op in SWITCHES for node in self._graph.graph_def.node)

    def program(self) -> Program:
        stages = list(self._program.stages)
        for number, stage in enumerate(stages):
            if isinstance(stage.exchange, GradientExchange):
                stages[number] = self._send(number, stage, stage.exchange)
        for number, stage in enumerate(stages):
            weights = stage.exchange
            if isinstance(weights, WeightExchange) and any(
                b.is_sent_early for b in weights.buckets
            ):
                stages[number] = replace(stage, exchange=replace(weights, is_awaited_in_graph=True))
                awaited = dict(enumerate(weights.buckets))
                for place in (*range(number + 1, len(stages)), *range(number + 1)):
                    targets = (*stages[place].targets, *self._receive(number, awaited, place))
                    stages[place] = replace(stages[place], targets=targets)
        return replace(self._program, stages=stages, calls=self._calls)

    def _send(self, number: int, stage: Stage, exchange: GradientExchange) -> Stage:
        """Each bucket is handed over in turn, and before the work that only later ones need."""
        graph, done, last = self._graph, set[str](), list[str]()
        for index, bucket in enumerate(exchange.buckets):
            if bucket.is_sent_early:
                inputs = [each.fetch for each in bucket.gradients]
                needed = graph.ancestors(inputs)
                self._delay(needed - done, last)
                done |= needed
                send = graph.add_call(f"tfspark_send_{number}_{index}", inputs)
                graph.wait(send, last)
                self._calls[send], last = SendBucket(number, index), [send]
                done.add(send)
        self._delay(self._program.stage_nodes[number] - done, last)
        return replace(stage, targets=(*stage.targets, *last))

    def _delay(self, names: Iterable[str], sends: list[str]) -> None:
        """The other collectives wait too, so that all workers keep one order."""
        for name in names:
            is_costly = self._can_order and any(part in self._graph[name].op for part in _COSTLY)
            if is_costly or name in self._calls:
                self._graph.wait(name, sends)

    def _receive(self, number: int, awaited: dict[int, Bucket], place: int) -> Iterator[str]:
        """Have a stage take the ``awaited`` buckets that it uses, and yield their assignments.

        Every use of a weight follows its arrival, which is awaited when all else is computed.
        """
        graph, users, nodes = self._graph, self._graph.users(), self._program.stage_nodes[place]
        exchange = self._program.stages[place].exchange
        computed = nodes & graph.ancestors(local_results([exchange] if exchange else []))
        blocked: set[str] = set()  # by these weights, or by those that arrive later
        for index, bucket in reversed(list(awaited.items())):
            names = [each.variable for each in bucket.gradients]
            readers = {name: sorted(nodes & set(users[name])) for name in names}
            if not any(readers.values()):
                continue
            del awaited[index]
            blocked |= reachable((n for each in readers.values() for n in each), users.__getitem__)
            before = {each for name in blocked & computed for each in graph.sources(name)}
            types = [graph.dtype(each.feed) for each in bucket.gradients]
            receive = graph.add_call(f"tfspark_receive_{number}_{index}_{place}", [], types)
            graph.wait(receive, sorted((before - blocked) & computed) if self._can_order else [])
            self._calls[receive] = ReceiveWeights(number, index)
            for output, name in enumerate(names):
                assign = graph.add_assign(f"{receive}/assign_{output}", name, f"{receive}:{output}")
                for reader in readers[name]:
                    graph.wait(reader, [assign])
                yield assign
