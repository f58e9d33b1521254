"""Traces the constraints of captured variables, for an optim method to apply."""

from __future__ import annotations

from dataclasses import replace

from tfspark.compiler.constraints import trace_constraint
from tfspark.compiler.model_spec import ModelSpec
from tfspark.frontends.captures import CaptureStore
from tfspark.graph.tracing import Trace


def with_traced_constraints(model: ModelSpec, graph_builder: CaptureStore) -> ModelSpec:
    """Return ``model`` with the constraints of its trained variables."""
    constraints = {}
    for weight in graph_builder.owner().trained:
        name = graph_builder.name_of(weight)
        if weight.constraint is not None and name in (model.gradients or ()):
            traced = trace_constraint(weight)
            # Inlining gives the builder's copy of each captured variable or constant.
            captured = {key: traced.graph.get_tensor_by_name(key) for key in traced.captures}
            captures = graph_builder.inline(Trace(traced.graph, captured), [], "constraint").results
            constraints[name] = replace(traced, captures=captures)
    return replace(model, constraints=constraints) if constraints else model
