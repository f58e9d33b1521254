"""The passes that depend on a launch, in order."""

from __future__ import annotations

import tensorflow.compat.v1 as tf

from tfspark.compiler.passes.bucket import bucket_gradients
from tfspark.compiler.passes.order_effects import order_effects
from tfspark.compiler.passes.overlap import overlap_exchanges
from tfspark.compiler.passes.schedule import schedule_collectives
from tfspark.compiler.passes.shard_updates import shard_updates
from tfspark.compiler.passes.share_reads import share_scalar_reads
from tfspark.compiler.passes.stages import cut_into_stages
from tfspark.compiler.program import Program
from tfspark.compiler.step_spec import ProgramSpec
from tfspark.graph.onednn import pad_small_feature_maps, separate_bias_gradients


def lower(program: Program, is_single: bool, overlaps: bool) -> tuple[tf.GraphDef, ProgramSpec]:
    """``overlaps`` says that exchanges are to run while the graph computes."""
    program = program.copy()
    separate_bias_gradients(program.graph)
    pad_small_feature_maps(program.graph)
    program = schedule_collectives(order_effects(program))
    # The weight of each part of a batch is known only when all parts have run.
    program = bucket_gradients(program, not is_single, overlaps and program.parts is None)
    program = share_scalar_reads(cut_into_stages(shard_updates(program)))
    first, writers = program.stage_nodes[0], program.writers()
    written = tuple(spec.name for node, spec in program.variables.items() if writers[node] & first)
    if overlaps:
        program = overlap_exchanges(program)
    spec = ProgramSpec(tuple(program.stages), program.calls, written, program.layout, program.parts)
    return program.graph.graph_def, spec
