"""tfspark through each of its three interfaces, and Keras alone on the driver."""

import os
import tempfile

import keras
import pyarrow.parquet as pq
import tensorflow as tf
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql.types import FloatType

from tfspark import KerasEstimator, KerasModel, TFDataset, TFOptimizer, TFPredictor


def dataset_of(job, folder):
    dataset = TFDataset.from_parquet(folder, job.FEATURES, "label", job.BATCH)
    return job.mapped(dataset) if hasattr(job, "mapped") else dataset


def lookups_of(job):
    return {name: keras.layers.StringLookup(job.TABLE_ROWS) for name in job.ADAPTED}


def compiled(job, lookups, **options):
    model, optimizer = job.keras_model(lookups)
    model.compile(optimizer, keras.losses.BinaryCrossentropy(from_logits=True), **options)
    return model


def adapted_model(job, dataset):
    dataset.adapt(lookups := lookups_of(job))
    return compiled(job, lookups)


def tfspark_figures(job, model, dataset, history):
    def score(frame):
        if hasattr(job, "mapped"):
            return TFPredictor.from_keras(model, dataset).predict(frame).select("prediction")
        return TFPredictor.from_keras(model).predict(frame, job.FEATURES).select("prediction")

    (epoch,) = history.epochs
    return {"loss": epoch["loss"], "steps": epoch["seconds"], "score": score}


def with_optimizer(job, spark, folder):
    model = adapted_model(job, dataset := dataset_of(job, folder))
    history = TFOptimizer.from_keras(model, dataset, progress=False).optimize()
    return tfspark_figures(job, model, dataset, history)


def with_keras_model(job, spark, folder):
    model = adapted_model(job, dataset := dataset_of(job, folder))
    return tfspark_figures(job, model, dataset, KerasModel(model).fit(dataset, verbose=0))


def with_estimator(job, spark, folder):
    model = adapted_model(job, dataset_of(job, folder)) if job.ADAPTED else compiled(job, {})
    options = {"featuresCols": job.FEATURES, "batchSize": job.BATCH, "progress": False}
    fitted = KerasEstimator(model, **options).fit(spark.read.parquet(folder))
    figures = tfspark_figures(job, model, None, fitted.history)
    return figures | {"score": lambda frame: fitted.transform(frame).select("prediction")}


def on_the_driver(job, spark, folder):
    """The whole table must fit in the driver's memory."""
    table, lookups = pq.read_table(folder), lookups_of(job)
    inputs = {name: tf.constant(table[name].to_numpy()) for name in job.FEATURES}
    for name, lookup in lookups.items():
        lookup.adapt(tf.data.Dataset.from_tensors(inputs[name]))
    model = compiled(job, lookups, steps_per_execution=32)
    labels = tf.constant(table["label"].to_numpy())
    order = tf.random.shuffle(tf.range(len(labels)))
    batches = tf.data.Dataset.from_tensor_slices(order).batch(job.BATCH)
    whole = tuple(inputs.values()), labels
    batches = batches.map(lambda rows: tf.nest.map_structure(lambda x: tf.gather(x, rows), whole))
    (loss,) = model.fit(batches.prefetch(2), shuffle=False, verbose=0).history["loss"]
    return {"loss": loss, "score": lambda frame: scored_by_udf(job, model, frame)}


def scored_by_udf(job, model, frame):
    """Spark's own way, tuned: one traced call for each large batch."""
    model.save(path := os.path.join(tempfile.mkdtemp(), "model.keras"))
    shapes = [[-1, *each.shape[1:]] for each in model.inputs]

    def load():
        call = tf.function(keras.saving.load_model(path, compile=False), reduce_retracing=True)

        def predict(columns):
            pairs = zip(columns, shapes, strict=True)
            return call([tf.constant(own.reshape(shape)) for own, shape in pairs]).numpy()[:, 0]

        # Spark counts the function's arguments.
        names = ", ".join(f"column{number}" for number in range(len(shapes)))
        return eval(f"lambda {names}: predict([{names}])", {"predict": predict})

    udf = predict_batch_udf(load, return_type=FloatType(), batch_size=8192)
    return frame.select(udf(*job.FEATURES))


RUNS = {
    "TFOptimizer": with_optimizer,
    "KerasModel": with_keras_model,
    "KerasEstimator": with_estimator,
    "Keras": on_the_driver,
}
