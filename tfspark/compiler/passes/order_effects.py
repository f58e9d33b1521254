"""Makes the step's other effects, such as batch norm's updates, precede the weights' update."""

from __future__ import annotations

from tfspark.compiler.program import Program


def order_effects(program: Program) -> Program:
    """A TF 1 graph leaves that order open. The first update already waits for ``side_effects``."""
    graph = program.graph
    feeds = [name for each in program.gradient_exchanges for name in each.feeds]
    later = graph.descendants(feeds)
    writes, inside = set[str]().union(*program.writers().values()) - later, program.regions()[1]
    # No node outside a TF 1 loop or branch can wait for one inside it, but only for what follows.
    following = graph.descendants(writes & inside) - later - {program.effects}
    awaited = {source for name in (*later, program.effects) for source in graph.sources(name)}
    graph.wait(program.side_effects, sorted((writes | following & awaited) - inside))
    return program
