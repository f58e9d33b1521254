"""Parts of a job, each beside the least that Spark itself needs for it."""

import time

import keras
import with_keras
from pyspark.sql import functions as F

from tfspark import MaxIteration, TFDataset, TFOptimizer, TFPredictor

FEW_PARTITIONS, MANY_PARTITIONS = 20, 2000
SCAN = "Spark's scan"


def seconds(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def scan(frame):
    frame.write.format("noop").mode("overwrite").save()


def take_a_step(dataset):
    """The model has one weight, so that the time goes into the records."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])

    def loss(features, labels):
        return keras.ops.mean(model(labels[:, None]))

    optimizer = TFOptimizer.from_function(loss, model, keras.optimizers.SGD(), dataset)
    optimizer.optimize(MaxIteration(1))


def reading(job, spark, folder):
    """From the path to the end of the first step, with the workers' imports."""
    theirs = seconds(lambda: scan(spark.read.parquet(folder)))
    ours = seconds(lambda: take_a_step(with_keras.dataset_of(job, folder)))
    return {"ours": ours, "theirs": theirs, "beside": SCAN}


def adapting(job, spark, folder):
    """On records that are cached, as training needs them to be anyway."""
    theirs = seconds(lambda: scan(spark.read.parquet(folder)))
    len(dataset := with_keras.dataset_of(job, folder))
    ours = seconds(dataset.adapt, with_keras.lookups_of(job))
    return {"ours": ours, "theirs": theirs, "beside": SCAN}


def scoring(job, spark, folder):
    """The second of two rounds, once Spark's Python workers have imported TensorFlow."""
    model, frame = with_keras.compiled(job, {}), spark.read.parquet(folder)
    predictor = TFPredictor.from_keras(model)
    for _ in range(2):
        ours = seconds(lambda: scan(predictor.predict(frame, job.FEATURES).select("prediction")))
        theirs = seconds(lambda: scan(with_keras.scored_by_udf(job, model, frame)))
    return {"ours": ours, "theirs": theirs, "beside": "A tuned `predict_batch_udf`"}


def partitions(job, spark, folder):
    """How much longer reading takes in 2,000 partitions than in 20."""
    records = spark.read.parquet(folder).count()
    values = [F.rand(n).cast("float").alias(name) for n, name in enumerate(job.FEATURES)]

    def times(count):
        frame = spark.range(records, numPartitions=count).select(*values, F.lit(1.0).alias("label"))
        frame = frame.withColumn("label", frame.label.cast("float"))
        dataset = TFDataset.from_dataframe(frame, job.FEATURES, "label", job.BATCH)
        passed_on = frame.mapInArrow(lambda batches: batches, frame.schema)
        return seconds(take_a_step, dataset), seconds(scan, passed_on)

    _, few, many = map(times, (FEW_PARTITIONS, FEW_PARTITIONS, MANY_PARTITIONS))
    return {"ours": many[0] - few[0], "theirs": many[1] - few[1], "beside": "`mapInArrow`'s growth"}


RUNS = {run.__name__: run for run in (reading, adapting, scoring, partitions)}
