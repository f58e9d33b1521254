"""A table that the graph writes is state, unless it is a Keras tokenizer's cache."""

import pytest
import tensorflow.compat.v1 as tf

from tfspark.compiler.extraction import as_model, extract, open_session
from tfspark.compiler.model_spec import ModelSpec
from tfspark.compiler.row_independence import plan_prediction
from tfspark.errors import TrainingError
from tfspark.graph.variable_store import SessionStore
from tfspark.ml.cache_tables import with_named_caches
from tfspark.spark.sources.schema_parsing import flat_schema


def test_a_written_table_is_refused_except_in_a_stage_where_it_is_a_cache():
    """Stages of tfspark 0.1 call a tokenizer's cache 'table', as they call any other."""
    schema = flat_schema(["words"], [[]], [tf.string])
    with tf.Graph().as_default(), tf.Session() as session:
        words = tf.placeholder(tf.string, [None])
        types = {"key_dtype": tf.string, "value_dtype": tf.int32}
        table = tf.raw_ops.MutableHashTableV2(**types, shared_name="table", name="table")
        lengths = tf.strings.length(words)
        write = tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=words, values=lengths)
        with tf.control_dependencies([write]):
            found = tf.raw_ops.LookupTableFindV2(table_handle=table, keys=words, default_value=-1)
        found.set_shape([None])
        model = ModelSpec(
            inputs={0: words}, outputs=[found], open_store=lambda: SessionStore(session)
        )
        with pytest.raises(TrainingError, match="each batch changes 'table'"):
            plan_prediction(model, schema, 1)
        net = extract(model)
    loaded = with_named_caches(net)
    assert plan_prediction(as_model(loaded), schema, 1).rows == 1
    with open_session(loaded) as session:
        assert session.run(loaded.outputs[0].name, {words.name: ["abc"]}) == [3]
