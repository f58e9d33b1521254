"""Spreads a ``tf.cond`` out into the graph, so that the proof sees an update inside it.

Keras updates in a branch under gradient accumulation, loss scaling and ``ema_overwrite_frequency``.
TensorFlow makes the same change before it runs a graph.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set

import tensorflow.compat.v1 as tf

from tfspark.compiler.passes.split_tables.proof import data_inputs
from tfspark.graph import op_libraries
from tfspark.graph.graph_defs import node_name
from tfspark.graph.node_index import NodeIndex, tensor_name


def inline_branches(graph: NodeIndex, variables: Set[str], within: Set[str]) -> bool:
    """Inline each ``If`` among ``within`` that uses one of the variables. Say if there was any."""
    conditions = [graph[name] for name in sorted(within) if graph[name].op == "If"]
    waiting = [each.name for each in conditions if variables & set(graph.sources(each.name))]
    has_any = bool(waiting)
    while waiting:
        waiting += (name for name in _inline(graph, waiting.pop()) if graph[name].op == "If")
    return has_any


def _inline(graph: NodeIndex, name: str) -> list[str]:
    """Return the nodes that come from the branches."""
    node, bodies = graph[name], list[str]()
    (condition, *arguments), waits = data_inputs(node), [n for n in node.input if n[0] == "^"]
    functions = {each.signature.name: each for each in graph.graph_def.library.function}
    truth = {"SrcT": graph.dtype(condition), "DstT": tf.bool}
    cast = graph.add(f"{name}/.truth", "Cast", [condition], **truth).name
    # TensorFlow removes a needless cast together with what it waits for.
    chosen = graph.add(f"{name}/.condition", "Identity", [cast, *waits], T=tf.bool).name
    switches = [
        graph.add(f"{name}/.switch_{n}", "Switch", [each, chosen], T=graph.dtype(each)).name
        for n, each in enumerate([chosen, *arguments])
    ]
    results = []
    for side, key in enumerate(["else_branch", "then_branch"]):
        function, scope = functions[node.attr[key].func.name], f"{name}/.{key}/"
        given = [
            graph.add(
                f"{scope}.input_{n}", "Identity", [f"{each}:{side}"], T=graph.dtype(each)
            ).name
            for n, each in enumerate(switches)
        ]
        results.append(_add_body(graph, function, scope, given[0], given[1:]))
        bodies += (scope + each.name for each in function.node_def)
    two, merged = tf.AttrValue(i=2), {}
    for n, pair in enumerate(zip(*results, strict=True)):
        merge = graph.add(f"{name}/.merge_{n}", "Merge", pair, T=graph.dtype(pair[0]), N=two)
        merged[f"{name}:{n}"] = merge.name
    # A node that takes a result of the ``If`` has also waited for its effects.
    for user in set(graph.users(controls=False)[name]):
        graph[user].input[:] = [merged.get(tensor_name(n), n) for n in graph[user].input]
        graph.wait(user, [name])
    graph.add(name, "NoOp", [f"^{merge.name}"])
    return bodies


def _add_body(
    graph: NodeIndex, function: tf.FunctionDef, scope: str, pivot: str, arguments: Sequence[str]
) -> list[str]:
    """Return its results, and then a tensor that follows its effects. ``pivot`` starts it."""
    signature = function.signature
    tensors = {own.name: each for own, each in zip(signature.input_arg, arguments, strict=True)}
    for node in function.node_def:
        tensors[node.name] = scope + node.name
        mark = "/.copy_" if node.op == "IdentityN" else ":"
        tensors |= {own: f"{scope}{node.name}{mark}{n}" for n, own in enumerate(_outputs(node))}
    for node in function.node_def:
        name = scope + node.name
        values = [tensors[each] for each in node.input if each[0] != "^"]
        waits = [f"^{node_name(tensors[each[1:]])}" for each in node.input if each[0] == "^"]
        if node.op == "IdentityN":  # of ``tf.custom_gradient``, which would join all the updates
            for n, dtype in enumerate(node.attr["T"].list.type):
                graph.add(
                    f"{name}/.copy_{n}", "Identity", [values[n], *waits], T=tf.as_dtype(dtype)
                )
            graph.add(name, "NoOp", [f"^{name}/.copy_{n}" for n in range(len(values))])
        else:
            attrs = {key: value for key, value in node.attr.items() if key != "_class"}
            graph.add(name, node.op, [*values, *waits] or [f"^{pivot}"], **attrs)
    effects = (f"^{scope}{node.name}" for node in function.node_def)
    done = graph.add(f"{scope}.done", "Identity", [pivot, *effects], T=tf.bool)
    return [*(tensors[function.ret[each.name]] for each in signature.output_arg), done.name]


def _outputs(node: tf.NodeDef) -> Iterator[str]:
    """The names that a function gives a node's outputs, in order."""
    for output in op_libraries.definition(node.op).output_arg:
        count = node.attr[output.number_attr].i if output.number_attr else 1
        count = len(node.attr[output.type_list_attr].list.type) if output.type_list_attr else count
        yield from (f"{node.name}:{output.name}:{index}" for index in range(count))
