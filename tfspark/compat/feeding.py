"""Binds and casts the columns of an Orca estimator's records to its graph's placeholders."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.data import binding
from tfspark.data.casting import cast_numbers
from tfspark.data.schema import BadValue, FieldSpec, Schema, unused_name
from tfspark.data.schema_inference import infer_structure, is_container
from tfspark.errors import DataError
from tfspark.frontends import tensor_args


class Placeholders:
    """Turns records into ``(features, labels)``, two dicts by the placeholders' names.

    Training, evaluation and scoring then all bind by those names, and so cannot disagree.
    """

    def __init__(self, inputs: Any, labels: Any) -> None:
        self.graph = tensor_args.listed(tensor_args.tensors("inputs", inputs))[0].graph
        given = (inputs, labels) if tensor_args.listed(labels) else (inputs,)
        self._tensors = tensor_args.named("inputs and labels", given, self.graph)
        self._feature_count = len(tensor_args.listed(inputs))
        self._is_ordered = not infer_structure(given).has_dicts

    def columns(self, features: Any, labels: Any) -> dict[str, Any]:
        """Return the arguments of ``from_dataframe`` that choose, shape and cast these columns."""
        record = ([features], [labels]) if labels else ([features],)
        nesting = infer_structure(record)
        columns = nesting.parts(record)
        keys = binding.named_leaves(nesting.tree)
        names = [key if key.names else binding.named(columns[n]) for n, key in enumerate(keys)]
        bound = self._bind(nesting, names, with_labels=True)
        taken, shapes, types = set[str](), {}, {}
        for key, number in bound.items():
            name, tensor = unused_name(columns[number], taken), self._tensors[key]
            types[name] = tensor.dtype
            if tensor.shape.rank:
                shapes[name] = tensor.shape[1:]
        parts = self._record({key: columns[number] for key, number in bound.items()})
        chosen = dict(zip(("feature_cols", "labels_cols"), parts, strict=False))
        return {**chosen, "shapes": shapes, "types": types}

    def arrays(self, record: Any, with_labels: bool) -> Any:
        return self._converter(record, _cast_array, with_labels)(record)

    def elements(self, dataset: Any, with_labels: bool) -> Any:
        convert = self._converter(dataset.element_spec, _cast_tensor, with_labels)
        is_tuple = type(dataset.element_spec) is tuple  # ``map`` unpacks only those
        return dataset.map(
            tf.autograph.experimental.do_not_convert(
                lambda *parts: convert(parts if is_tuple else parts[0])
            )
        )

    def nested_as(self, schema: Schema) -> Any:
        """Return the placeholder for each of a dataset's inputs."""
        bound = self._bind(schema, binding.named_leaves(schema.tree), with_labels=True)
        tensors = [self._tensors[key] for key in sorted(bound, key=bound.__getitem__)]
        # Under its column's name, a placeholder is not bound again by its op's.
        keyed = ({name: tensor} for name, tensor in zip(schema.names, tensors, strict=True))
        return schema.nest(tensors if schema.has_dicts else keyed)

    def _converter(
        self, example: Any, cast: Callable[[Any, tf.Tensor], Any], with_labels: bool
    ) -> Callable[[Any], Any]:
        nesting = infer_structure(example)
        bound = self._bind(nesting, binding.named_leaves(nesting.tree), with_labels)

        def convert(record: Any) -> Any:
            parts = nesting.parts(record) if is_container(example) else [record]
            return self._record({k: cast(parts[n], self._tensors[k]) for k, n in bound.items()})

        return convert

    def _bind(
        self, nesting: Schema, columns: list[binding.Named], with_labels: bool
    ) -> dict[str, int]:
        """Return each placeholder's column number, in the placeholders' order."""
        keys, count = list(self._tensors), self._feature_count
        wanted = keys if with_labels else keys[:count]
        if len(columns) < len(wanted) or (with_labels and len(columns) > len(wanted)):
            raise ValueError(
                f"the records have {len(columns)} columns, but the estimator feeds {wanted}; give "
                "one column or array for each of these placeholders"
            )
        inputs, pairs = list(map(binding.named, keys)), dict[int, int]()
        is_pair = _is_pair(nesting.tree, count, binding.match_names(columns, inputs))
        groups = [slice(0, count), slice(count, None)] if is_pair else [slice(0, None)]
        for group in groups:
            found = binding.bind(
                columns[group],
                inputs[group],
                needed=range(len(wanted) - group.start),
                is_ordered=self._is_ordered and not nesting.has_dicts,
            )
            pairs |= {group.start + own: group.start + column for own, column in found.items()}
        if missing := [key for number, key in enumerate(wanted) if number not in pairs]:
            raise ValueError(f"the records have no column for {missing}; add one for each")
        return {key: pairs[number] for number, key in enumerate(wanted)}

    def _record(self, values: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        items, count = list(values.items()), self._feature_count
        return tuple(dict(part) for part in (items[:count], items[count:]) if part)


def _is_pair(tree: Any, features: int, by_name: Mapping[int, int]) -> bool:
    """Whether the records are ``(features, labels)``, so that each part binds separately."""
    if isinstance(tree, Mapping) or len(tree) != 2 or len(Schema(tree[:1]).specs) != features:
        return False
    is_flat = all(isinstance(part, FieldSpec) for part in tree)
    return not is_flat or all(number == column for number, column in by_name.items())


def _cast_array(array: Any, placeholder: tf.Tensor) -> Any:
    """Cast an array. Floats may round; any other value that would change is a ``DataError``."""
    if type(array) is not np.ndarray or array.dtype.kind not in "biuf" or not array.size:
        return array
    if not _needs_cast(tf.as_dtype(array.dtype), placeholder):
        return array
    spec = FieldSpec(placeholder.op.name, array.shape[1:], placeholder.dtype.name)
    sizes = np.full(array.shape[:1], array[:1].size)
    try:
        return cast_numbers(spec, array.ravel(), sizes).reshape(array.shape)
    except BadValue as fault:
        raise DataError(f"record {fault.row} (counted from 0): {fault}") from None


def _cast_tensor(value: Any, placeholder: tf.Tensor) -> Any:
    """As ``_cast_array``. The error comes when the dataset is read."""
    if not isinstance(value, tf.Tensor) or not _needs_cast(value.dtype, placeholder):
        return value
    result = tf.cast(value, placeholder.dtype)
    if value.dtype.is_floating and result.dtype.is_floating:
        kept = tf.equal(tf.is_inf(value), tf.is_inf(result))
    else:  # going back alone would miss a change of sign between signed and unsigned types
        signs = (tf.cast(each, tf.float64) < 0 for each in (value, result))
        kept = tf.equal(tf.cast(result, value.dtype), value) & tf.equal(*signs)
    problem = (
        f"{placeholder.op.name} is {result.dtype.name}, which cannot hold this "
        f"{value.dtype.name} value; give the placeholder a type that can"
    )
    with tf.control_dependencies([tf.Assert(tf.reduce_all(kept), [problem, value])]):
        return tf.identity(result)


def _needs_cast(dtype: tf.DType, placeholder: tf.Tensor) -> bool:
    return dtype != placeholder.dtype and tf.string not in (dtype, placeholder.dtype)
