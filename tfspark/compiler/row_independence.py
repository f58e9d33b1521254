"""Finds which records may share a run of the model, so that each gets the outputs it gets alone."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import tensorflow.compat.v1 as tf

from tfspark.compiler.batch_sizes import inference_batch_sizes
from tfspark.compiler.inference_graph import BatchPlan, Tower
from tfspark.compiler.loss_reduction import Batching, constant_specs
from tfspark.compiler.model_spec import ModelSpec
from tfspark.compiler.partitioner.averaging import Averaging, Term
from tfspark.compiler.partitioner.placements import Partial, Placement, Plan, Split
from tfspark.compiler.partitioner.symbolic import SymbolicBatch
from tfspark.compiler.towers import find_towers
from tfspark.data.schema import Part, Schema
from tfspark.errors import TrainingError
from tfspark.graph import op_types
from tfspark.graph.placeholders import UNPADDING
from tfspark.graph.source_map import where
from tfspark.graph.symbolic.live import read_live
from tfspark.graph.symbolic.values import OpResult, Value, upstream
from tfspark.log import warn

# Over the batch axis, these ops give a batch of copies of a record other results than the record.
_COUNT_COPIES = op_types.SOFTMAXES | op_types.MATMULS | {"Cumprod", "Cumsum", "Prod", "Sum"}
_TEXT_ADVICE = "; a Keras model's TextVectorization runs in batches given output_sequence_length"


def plan_prediction(model: ModelSpec, schema: Schema, rows: int) -> BatchPlan:
    """Records share a run only where the graph is proved to keep them apart."""
    most, padded_sizes = inference_batch_sizes(model, rows)
    found = RowIndependence(model, tf.nest.flatten(model.outputs), Batching(schema, most, most))
    obstacle = found.obstacle()
    if obstacle is not None and obstacle.type in _COUNT_COPIES and 1 in padded_sizes:
        raise TrainingError(
            f"the op {obstacle.type} mixes the records of a batch, and the graph cannot run on one "
            "record alone; leave the batch size open, and give each squeeze and each reduction an "
            f"axis other than the batch's{_where(obstacle)}"
        )
    if obstacle is not None and rows > 1:
        if norm := found.training_batch_norm():
            raise TrainingError(
                "batch norm is in training mode in these outputs, so a record's prediction would "
                "depend on its batch; build them with is_training=False, or make that a "
                "placeholder and give it in tensor_with_value or feed_dict. To normalize each "
                f"record by itself, score with a batch size of 1{_where(norm)}"
            )
        advice = _TEXT_ADVICE if obstacle.type.startswith("StringSplit") else ""
        warn(
            f"each record is scored by itself, which is slower, because the op {obstacle.type} "
            f"may let the records of a batch affect each other{advice}{_where(obstacle)}"
        )
    if obstacle is not None:
        return BatchPlan(most, padded_sizes, found.padded_fields(), is_alone=True)
    return BatchPlan(most, padded_sizes, found.padded_fields(), towers=found.towers())


class RowIndependence:
    """The analysis of ``roots`` in inference mode. It refuses state that no process would keep."""

    def __init__(self, model: ModelSpec, roots: Sequence[tf.Tensor], batching: Batching) -> None:
        graph, self._specs = read_live(roots), batching.schema.specs
        constants = constant_specs(model.eval_feeds)
        batch = SymbolicBatch(graph, batching.input_specs(model), constants, batching.rows)
        numbers = {tensor.op.name: number for number, tensor in model.inputs.items()}
        self._inputs = {
            op: divmod(numbers[op.node.name], len(self._specs))
            for op in batch.run.ops
            if op.node in batch.feeds.inputs
        }
        self._towers = partial(find_towers, batch, roots, model.inputs)
        self._ops, self._results = batch.run.ops, batch.run.results
        self._sources = list(upstream((value.op for value in self._results), _value_inputs))
        self._paddings = [op for op in self._sources if _pads_to_longest(op)]
        self._proof = _Proof(batch, {op for op in self._paddings if self._reads_values(op)})
        if not model.keeps_state:
            self._refuse_state()

    def obstacle(self) -> OpResult | None:
        """The op past which a root is not known to have a row that its record alone decides."""
        return next(filter(None, map(self._proof.obstacle, self._results)), None)

    def pads_by_values(self) -> bool:
        """Whether the graph pads to a length that the batch's values decide, as of split text."""
        return bool(self._proof.paddings)

    def training_batch_norm(self) -> OpResult | None:
        return next((op for op in self._sources if op in self._proof.batch_norms), None)

    def padded_fields(self) -> tuple[int, ...]:
        """The fields of varying shape whose padding the roots may see."""
        readers = (op for op in self._ops if UNPADDING not in op.node.name)
        seen = {value.op for op in readers for value in op.inputs}
        seen |= {value.op for value in self._results}
        fields = {
            field
            for op, (part, field) in self._inputs.items()
            if self._paddings or (part == Part.DENSE and op in seen)
        }
        return tuple(sorted(field for field in fields if self._specs[field].varies))

    def towers(self) -> tuple[Tower, ...]:
        fields = self.padded_fields()
        varying = {op.node.live: own for op, (_, own) in self._inputs.items() if own in fields}
        return self._towers(varying, lambda value: self._proof.obstacle(value) is None)

    def _reads_values(self, padding: OpResult) -> bool:
        """Lengths that follow from the records' shapes are equal among records of one shape."""
        lengths = (value.op for value in (padding.inputs[0], *padding.inputs[3:]))
        sources = upstream(
            lengths, lambda op: () if op.type in op_types.SHAPE_READERS else op.inputs
        )
        return any(self._inputs[op][0] != Part.SHAPES for op in sources if op in self._inputs)

    def _refuse_state(self) -> None:
        read = {op.node for op in self._sources if op_types.CACHE_TABLE not in op.node.name}
        for op in self._ops:
            if op_types.is_write(op.type) and (state := _variable_of(op.inputs[0])).node in read:
                raise TrainingError(
                    f"the model is stateful: each batch changes {state.node.name!r} for the next, "
                    "but Spark's tasks each see a part of the records; take the state as an "
                    f"input, or run the model on the driver{_where(op)}"
                )


class _Proof(Averaging):
    """``Averaging``, without what it lets differ between workers. ``paddings`` are obstacles."""

    def __init__(self, batch: SymbolicBatch, paddings: set[OpResult]) -> None:
        self.paddings, self.batch_norms = paddings, set[OpResult]()
        super().__init__(batch)

    def obstacle(self, value: Value) -> OpResult | None:
        term = self.mean(value)
        is_by_record = term == Term() and self._placements.get(value) == Split(0)
        return None if is_by_record else term.obstacle or value.op

    def _term(self, op: OpResult, plan: Plan, inputs: Sequence[Placement]) -> Term:
        reduces = any(isinstance(each, Partial) for each in plan.outputs)
        if op.type.startswith("FusedBatchNorm") and op in self.statistics:
            # Layer norm uses this kernel too, with the records as its channels.
            channels = op.node.attr("data_format", "NHWC").index("C")
            if isinstance(inputs[0], Split) and inputs[0].axis != channels:
                self.batch_norms.add(op)
        elif op in self.statistics or (reduces and _is_channel_variance(op)):
            self.batch_norms.add(op)
        term = super()._term(op, plan, inputs)
        mixes = reduces or op in self.batch_norms or op in self.paddings
        return Term(obstacle=op) if mixes and term.obstacle is None else term

    def _is_built_in_constant(self, value: Value, placement: Placement) -> bool:
        """A constant with a row for each place in the batch gives each place its own outputs."""
        return False


def _is_channel_variance(op: OpResult) -> bool:
    is_variance = op.type == "Mean" and op.inputs[0].op.type in ("Square", "SquaredDifference")
    return is_variance and any(size != 1 for size in op.outputs[0].dims)


def _pads_to_longest(op: OpResult) -> bool:
    return op.type == "RaggedTensorToTensor" and None in op.outputs[0].dims[1:]


def _value_inputs(op: OpResult) -> Sequence[Value]:
    """Fused batch norm in training mode takes the moving statistics only to update them."""
    is_training = op.type.startswith("FusedBatchNorm") and op.node.attr("is_training", True)
    return op.inputs[:3] if is_training else op.inputs


def _variable_of(handle: Value) -> OpResult:
    while handle.op.inputs:
        handle = handle.op.inputs[handle.index if handle.op.type == "IdentityN" else 0]
    return handle.op


def _where(op: OpResult) -> str:
    live = op.call_site.live
    return "" if live is None else where(live)
