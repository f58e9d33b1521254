"""Finds the weights whose update is elementwise, so that each worker can update a shard of them.

The proof reads the update's ops, and not the optimizer's name. It therefore holds for tfspark's
optim methods, Keras's optimizers and a TF 1 train op alike, and for users' subclasses of them.
"""

from __future__ import annotations

from collections.abc import Callable, Set
from dataclasses import replace

from tfspark.compiler.program import ElementwiseUpdate, Program, local_results
from tfspark.compiler.step_spec import GradientExchange, GradientSpec
from tfspark.graph import op_types
from tfspark.graph.graph_defs import node_name
from tfspark.graph.node_index import reachable, tensor_name

# Sharding costs a step a fixed time, and a time for each variable. Smaller updates save less.
_LEAST_EACH, _LEAST_TOTAL = 1 << 12, 1 << 18

_ELEMENTWISE = {
    *op_types.ELEMENTWISE - op_types.IDENTITIES - {"BiasAdd", "EnsureShape", "Merge"},
    *("DeepCopy", "Identity", "OnesLike", "ReadVariableOp", "ZerosLike"),
    *(f"Assign{how}{kind}" for how in ("", "Add", "Sub") for kind in ("", "VariableOp")),
    *(f"{kind}Apply{kernel}" for kernel in op_types.OPTIMIZER_KERNELS for kind in ("", "Resource")),
}


def find_elementwise_updates(
    program: Program, is_scalar: Callable[[str], bool], validated: Set[str], changed: Set[str]
) -> Program:
    """Validation reads the ``validated`` variables, and writes the ``changed`` ones."""
    found: list[ElementwiseUpdate] = []
    for exchange in program.gradient_exchanges:
        large = [
            each
            for each in exchange.gradients
            if not each.fetch_ids and each.size >= _LEAST_EACH and each.variable not in changed
        ]
        if sum(each.size for each in large) < _LEAST_TOTAL:
            continue
        graph = _UpdateGraph(program, exchange, is_scalar, validated)
        updates = {each: own for each in large if (own := graph.update_of(each))}
        # The whole weights arrive only after all these updates, so none of them can read one.
        needed = program.graph.ancestors(name for own in updates.values() for name in own.nodes)
        updates = {g: own for g, own in updates.items() if not needed & own.later_readers}
        if sum(each.size for each in updates) >= _LEAST_TOTAL:
            found += updates.values()
    return replace(program, elementwise=found)


class _UpdateGraph:
    def __init__(
        self,
        program: Program,
        exchange: GradientExchange,
        is_scalar: Callable[[str], bool],
        validated: Set[str],
    ) -> None:
        self._graph = graph = program.graph
        self._variables, self._is_scalar, self._validated = program.variables, is_scalar, validated
        self._users, self._writers = graph.users(controls=False), program.writers()
        self._after, self._waiting = graph.descendants(exchange.feeds), graph.users()
        on_batch = graph.descendants(program.inputs, controls=False)
        results = [*on_batch, *program.figures, *local_results(program.exchanges)]
        self._elsewhere = graph.ancestors(results, controls=False)

    def update_of(self, gradient: GradientSpec) -> ElementwiseUpdate | None:
        """Walks from the gradient and the weight, both ways, along every tensor but scalars."""
        graph, feed, weight = self._graph, node_name(gradient.feed), gradient.variable
        found, waiting = {feed, weight}, [feed, weight]
        while waiting:
            node = graph[waiting.pop()]
            if node.name in self._variables:
                if self._variables[node.name].shape != gradient.shape:
                    return None
            elif node.name != feed and node.op not in _ELEMENTWISE:
                return None
            inputs = (name for name in map(tensor_name, node.input) if name[0] != "^")
            sources = {node_name(name) for name in inputs if not self._is_scalar(name)}
            new = (sources | (set(self._users[node.name]) - self._elsewhere)) - found
            found |= new
            waiting += new
        variables = {name: self._variables[name] for name in sorted(found & self._variables.keys())}
        slots = variables.keys() - {weight}
        # The forward pass needs the whole weight, so the update gets its own copy of those nodes.
        copied = {weight} | (found & self._elsewhere)
        writes = {name for each in variables for name in self._writers[each]}
        is_private = (
            not copied & {feed, *slots, *writes}
            and not slots & self._validated
            and writes <= found & self._after
        )
        if not is_private or self._variables[weight].dtype != graph.dtype(feed).name:
            return None
        readers = copied | ({user for name in copied for user in self._users[name]} - found)
        later = readers & reachable(writes, self._waiting.__getitem__)
        return ElementwiseUpdate(weight, variables, found, copied, later)
