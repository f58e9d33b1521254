"""Compares ways to feed or score the same records. A suite's variants take turns, in one Spark."""

from __future__ import annotations

import argparse
import importlib
import logging
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # before TensorFlow is imported

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow.compat.v1 as tf
from pyspark import SparkContext
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import ArrayType, FloatType

from tfspark import (
    Adam,
    Loss,
    MaxEpoch,
    TFDataset,
    TFOptimizer,
    TFPredictor,
    Top1Accuracy,
    init_nncontext,
)

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
Trial = Callable[[], tuple[float, str]]  # gives the seconds, and what came out


def example(folder: str, module: str) -> ModuleType:
    sys.path.insert(0, str(EXAMPLES / folder))
    sys.modules.pop(module, None)  # several examples have a train.py
    return importlib.import_module(module)


def epochs_of(optimizer: TFOptimizer, metric: str) -> Trial:
    """Each call trains one more epoch."""
    done = 0

    def trial() -> tuple[float, str]:
        nonlocal done
        done += 1
        (epoch,) = optimizer.optimize(MaxEpoch(done)).epochs
        return epoch["seconds"], f"{metric} {epoch[metric]:.4f}"

    return trial


def lenet(sc: SparkContext, folder: str) -> dict[str, Trial]:
    train = example("lenet", "train")
    training, held = ((x, y.astype(np.int32)) for x, y in train.digits.load(None))
    encoded = [
        train.write_parquet(sc, *part, f"{folder}/bytes-{number}")
        for number, part in enumerate((training, held))
    ]
    for name, (images, labels) in (("training", training), ("held", held)):
        pixels = list(images.reshape(-1, 784).astype(np.int16))
        pq.write_table(pa.table({"image": pixels, "label": labels}), f"{folder}/{name}")
    datasets = {
        "arrays": TFDataset.from_ndarrays(training, 64, val_tensors=held, seed=0),
        "Parquet": TFDataset.from_parquet(
            f"{folder}/training",
            "image",
            "label",
            64,
            validation_path=f"{folder}/held",
            seed=0,
            shapes={"image": [28, 28, 1]},
            types={"image": tf.uint8},
        ),
        "Parquet, transform": train.from_parquet(*encoded, 64),
    }
    trials = {}
    for name, dataset in datasets.items():
        with tf.Graph().as_default():
            image, label = dataset.tensors
            tf.set_random_seed(0)
            logits = train.lenet(image)
            loss = tf.losses.sparse_softmax_cross_entropy(label, logits)
            optimizer = TFOptimizer(
                loss, Adam(1e-3), None, logits, label, Top1Accuracy(), progress=False
            )
        trials[name] = epochs_of(optimizer, "Top1Accuracy")
    return trials


def loading(_: SparkContext, folder: str) -> dict[str, Trial]:
    """From a DataFrame over Parquet to counted blocks, with the floats in one column or in 100."""
    floats = np.random.default_rng(0).random((200_000, 100), np.float32)
    spark, trials = SparkSession.builder.getOrCreate(), {}
    tables = {
        "array": pa.table({"x": list(floats)}),
        "columns": pa.table({f"x{number}": column for number, column in enumerate(floats.T)}),
    }

    def timed(make: Callable[[], TFDataset]) -> tuple[float, str]:
        started = time.perf_counter()
        records = len(make())
        return time.perf_counter() - started, f"{records:,} records"

    for name, table in tables.items():
        pq.write_table(table, f"{folder}/{name}", row_group_size=25_000, use_dictionary=False)
        frame = spark.read.parquet(f"{folder}/{name}")
        # The quickest way through df.rdd: one input, whose shape and type are declared.
        rdd = frame.rdd if name == "array" else frame.rdd.map(lambda row: [list(row)])
        by_arrow = partial(TFDataset.from_dataframe, frame, frame.columns)
        by_rows = partial(TFDataset.from_rdd, rdd, ["x"], [[100]], [tf.float32])
        trials[f"{name}: from_dataframe"] = partial(timed, by_arrow)
        trials[f"{name}: df.rdd"] = partial(timed, by_rows)
    return trials


def lstm(sc: SparkContext, _: str) -> dict[str, Trial]:
    train = example("lstm_bucketing", "train")
    sentences = train.corpus.sentences(None)
    vocabulary = train.corpus.Vocabulary.of(sentences, train.WORDS)
    records = [[vocabulary.encode(sentence)] for sentence in sentences]
    rdd, held = sc.parallelize([r for n, r in enumerate(records) if n % 10]), records[::10]
    trials = {}
    for name, boundaries in (("buckets", train.BOUNDARIES), ("plain padding", None)):
        dataset = TFDataset.from_rdd(
            *(rdd, ["tokens"], [[None]], [tf.int32], 32),
            val_rdd=sc.parallelize(held),
            seed=0,
            bucket_by=boundaries and "tokens",
            bucket_boundaries=boundaries,
        )
        with tf.Graph().as_default():
            tf.set_random_seed(0)
            lengths = dataset.ragged("tokens").row_lengths()
            loss = train.masked_loss(dataset.tensors[0], lengths, len(vocabulary.words))
            optimizer = TFOptimizer(loss, Adam(5e-3), val_method=Loss(), progress=False)
        trials[name] = epochs_of(optimizer, "Loss")
    return trials


def scoring(_: SparkContext, folder: str) -> dict[str, Trial]:
    """A Keras MLP over a cached DataFrame of 100,000 x 784 floats, in batches of 256."""
    import keras

    keras.utils.set_random_seed(0)
    hidden, logits = keras.layers.Dense(128, "relu"), keras.layers.Dense(10)
    model, path = keras.Sequential([keras.Input((784,)), hidden, logits]), f"{folder}/mlp.keras"
    model.save(path)
    pixels = np.random.default_rng(0).random((100_000, 784), np.float32)
    pq.write_table(pa.table({"x": list(pixels)}), f"{folder}/pixels", row_group_size=12_500)
    frame = SparkSession.builder.getOrCreate().read.parquet(f"{folder}/pixels").cache()

    def load() -> Callable[[np.ndarray], np.ndarray]:
        return keras.models.load_model(path).predict_on_batch

    udf = predict_batch_udf(
        load, return_type=ArrayType(FloatType()), batch_size=256, input_tensor_shapes=[[784]]
    )

    def timed(score: Callable[[], DataFrame]) -> tuple[float, str]:
        started = time.perf_counter()
        ((mean,),) = score().selectExpr("avg(prediction[0])").collect()
        return time.perf_counter() - started, f"mean {mean:.5f}"

    ours = partial(TFPredictor.from_keras(model).predict, frame, "x", batch_per_thread=256)
    return {
        "TFPredictor": partial(timed, ours),
        "predict_batch_udf": partial(timed, lambda: frame.withColumn("prediction", udf("x"))),
    }


def compare(trials: Mapping[str, Trial], rounds: int) -> None:
    """A ratio is to the first variant with the same prefix: the median of those in each round."""
    seconds: dict[str, list[float]] = {name: [] for name in trials}
    outcomes = {}
    for number in range(rounds + 1):
        for name in list(trials)[:: -1 if number % 2 else 1]:
            taken, outcomes[name] = trials[name]()
            print(f"  round {number}, {name}: {taken:.2f} s", file=sys.stderr, flush=True)
            if number:  # the first round only warms up
                seconds[name].append(taken)
    for name, own in seconds.items():
        base = next(other for other in seconds if other.startswith(name.rpartition(":")[0]))
        ratios = np.divide(own, seconds[base])
        print(
            f"  {name:<28}{statistics.median(own):6.2f} s   {np.median(ratios):.2f} times "
            f"({ratios.min():.2f} to {ratios.max():.2f})   {outcomes[name]}",
            flush=True,
        )


SUITES = {"lenet": lenet, "loading": loading, "lstm": lstm, "scoring": scoring}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=SUITES, action="append", help="default: all")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    logging.getLogger("tfspark").setLevel(logging.WARNING)
    settings = {
        "spark.master": "local[2]",
        "spark.ui.enabled": "false",
        "spark.driver.memory": "4g",
    }
    sc = init_nncontext(settings, "ERROR")
    for suite in args.suite or SUITES:
        print(f"{suite}, {args.rounds} rounds", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            compare(SUITES[suite](sc, folder), args.rounds)


if __name__ == "__main__":
    main()
