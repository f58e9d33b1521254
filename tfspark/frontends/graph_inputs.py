"""Finds the placeholders of a user's graph, and binds the fields of the records to them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.data.binding import ModelInputs, bind, named, named_leaves
from tfspark.data.schema import STRING, BadValue, FieldSpec, Part, Schema
from tfspark.dataset import TFDataset, distributed
from tfspark.frontends import tensor_args
from tfspark.frontends.base import input_spec
from tfspark.graph.placeholders import all_placeholders, placeholders_of
from tfspark.graph.traversal import ancestors
from tfspark.spark.sources.schema_parsing import dtype_name


def datasets_under(roots: Sequence[tf.Tensor]) -> list[TFDataset]:
    """The datasets whose ``tensors`` the roots are built on."""
    used = ancestors(roots)
    known = placeholders_of(roots[0].graph).items()
    return [dataset for dataset, own in known if any(t.op in used for t in own.numbered.values())]


class GraphInputs:
    """The placeholders that records feed: those in ``given``, or else the dataset's own.

    ``is_ordered`` is False if the user did not choose the order of ``given``.
    """

    def __init__(
        self, graph: tf.Graph, dataset: TFDataset | None, given: Any, is_ordered: bool = True
    ) -> None:
        own = placeholders_of(graph).get(dataset)
        self._given, self._is_ordered, self._has_dataset = given, is_ordered, own is not None
        # The placeholders of each input's parts, by the op of the dense one.
        self._parts: dict[tf.Operation, dict[Part, tf.Tensor]] = {}
        for each in all_placeholders(graph):
            for number, tensor in each.numbered.items():
                part, field = divmod(number, len(each.inputs))
                self._parts.setdefault(each.inputs[field].op, {})[Part(part)] = tensor
        if given is not None:
            self.by_name = tensor_args.named("inputs", given, graph)
            self._names = list(map(named, self.by_name))
        else:
            assert dataset is not None and own is not None
            schema = distributed(dataset).schema
            self.by_name = dict(zip(schema.names, own.inputs, strict=True))
            self._names = [named(each.label) for each in named_leaves(schema.tree)]

    def schema(self) -> Schema:
        specs = {name: input_spec(name, tensor) for name, tensor in self.by_name.items()}
        is_keyed = isinstance(self._given, Mapping) and len(specs) > 1  # one value may come bare
        return Schema(specs if is_keyed else list(specs.values()))

    def model_inputs(self, bound: Mapping[int, tf.Tensor]) -> ModelInputs:
        own = {t.op: each.names for t, each in zip(self.by_name.values(), self._names, strict=True)}
        names = {number: own[tensor.op] for number, tensor in bound.items() if tensor.op in own}
        return ModelInputs(list(names), names, self._is_ordered)

    def bind_needed(
        self, schema: Schema, roots: Sequence[tf.Tensor], fed: Sequence[tf.Tensor]
    ) -> dict[int, tf.Tensor]:
        """Bind the inputs that ``roots`` need beyond ``fed``. Scoring casts and reshapes to fit."""
        tensors = list(self.by_name.values())
        needed = ancestors(roots, [*tensors, *fed])
        wanted = {
            place: name
            for place, (name, tensor) in enumerate(self.by_name.items())
            if any(part.op in needed for part in self.parts_of(tensor).values())
        }
        names, columns = schema.names, named_leaves(schema.tree)
        if self._has_dataset and self._given is not None and set(wanted.values()) <= set(names):
            columns = list(map(named, names))  # a dataset's placeholders have its default names too
        pairs = bind(columns, self._names, needed=wanted, is_ordered=self._is_ordered)
        if missing := [name for place, name in wanted.items() if place not in pairs]:
            raise ValueError(
                f"the model needs the input {missing[0]!r}, but the records have {names}"
            )
        return self._checked(schema, {pairs[place]: tensors[place] for place in wanted}, False)

    def bind_all(self, schema: Schema) -> dict[int, tf.Tensor]:
        """Bind every field to one input. Training feeds each field as it is."""
        given = list(self.by_name.values()) if self._given is None else self._given
        tensors = tf.nest.flatten(given)
        if len(tensors) != len(schema.specs):
            raise ValueError(
                f"inputs has {len(tensors)} tensors, but the dataset has {len(schema.specs)}"
            )
        if self._given is None:
            bound = dict(enumerate(tensors))
        elif schema.has_dicts or isinstance(self._given, Mapping):
            try:
                bound = dict(enumerate(schema.values(self._given)))
            except BadValue:
                raise ValueError("inputs must have the structure of dataset.tensors") from None
        else:
            names = dict(zip((t.op for t in self.by_name.values()), self._names, strict=True))
            pairs = bind(named_leaves(schema.tree), [names[tensor.op] for tensor in tensors])
            bound = dict(sorted((field, tensors[place]) for place, field in pairs.items()))
        return self._checked(schema, bound, True)

    def _checked(
        self, schema: Schema, bound: dict[int, tf.Tensor], is_exact: bool
    ) -> dict[int, tf.Tensor]:
        for number, tensor in bound.items():
            if not _can_feed(spec := schema.specs[number], tensor, is_exact):
                raise ValueError(
                    f"the input {spec.name!r} is {spec} in each record, so it cannot feed "
                    f"{tensor.op.name!r}, which is {tensor.dtype.name} {tensor.shape}"
                )
            sizes = zip(spec.shape, tensor.shape[1:] if tensor.shape.rank else (), strict=False)
            if is_exact and any(own is None and tf.dimension_value(its) for own, its in sizes):
                raise ValueError(
                    f"the input {spec.name!r} is {spec}, so padding could fill a short record out "
                    f"to the shape {tensor.shape} of {tensor.op.name!r}; declare the input's "
                    "shape, pad it in a map, or leave the placeholder's size open"
                )
        return self.numbered(bound, len(schema.specs))

    def numbered(self, bound: dict[int, tf.Tensor], fields: int) -> dict[int, tf.Tensor]:
        """``bound`` with the inputs' other parts, numbered as ``ModelSpec.inputs``."""
        return bound | {
            part.number(number, fields): placeholder
            for number, tensor in bound.items()
            for part, placeholder in self.parts_of(tensor).items()
        }

    def parts_of(self, tensor: tf.Tensor) -> Mapping[Part, tf.Tensor]:
        return self._parts.get(tensor.op, {Part.DENSE: tensor})


def _can_feed(spec: FieldSpec, tensor: tf.Tensor, is_exact: bool) -> bool:
    shape_fits = tensor.shape.is_compatible_with([None, *spec.shape])
    if is_exact:
        return shape_fits and tensor.dtype == spec.dtype
    wanted, shape = dtype_name(spec.name, tensor.dtype), tensor.shape[1:]
    if STRING in (spec.dtype, wanted):
        type_fits = spec.dtype == wanted
    else:  # floats may round, but integers must not wrap
        is_float = np.dtype(wanted).kind in "fc"
        type_fits = np.can_cast(spec.dtype, wanted, "same_kind" if is_float else "safe")
    is_flat = len(spec.shape) <= 1 and not spec.varies and shape.is_fully_defined()
    fills = is_flat and math.prod(spec.shape) == shape.num_elements()  # type: ignore[arg-type]
    return type_fits and (shape.is_compatible_with(spec.shape) or fills)
