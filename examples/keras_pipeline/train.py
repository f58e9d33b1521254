"""Tells benign tumours from malignant ones, by a Keras model inside a Spark ML Pipeline.

The data is the Wisconsin breast cancer table that scikit-learn ships: 569 rows of 30 measurements.
"""

from __future__ import annotations

import argparse
import os
import tempfile

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # before TensorFlow is imported

import keras
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import BinaryClassificationEvaluator, MulticlassClassificationEvaluator
from pyspark.ml.feature import StandardScaler, VectorAssembler
from pyspark.sql import SparkSession
from sklearn.datasets import load_breast_cancer

from tfspark import KerasEstimator, init_nncontext


def network(inputs: int) -> keras.Model:
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((inputs,)),
            keras.layers.Dense(32, "relu"),
            keras.layers.Dropout(0.2),
            keras.layers.Dense(1, "sigmoid"),
        ]
    )
    model.compile(keras.optimizers.AdamW(3e-3), "binary_crossentropy", metrics=["accuracy"])
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument(
        "--save", metavar="PATH", help="for the fitted pipeline; on a cluster, a shared path"
    )
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")

    sc = init_nncontext("Keras pipeline")
    table = load_breast_cancer()
    names = table.feature_names.tolist()
    pairs = zip(table.data.tolist(), table.target.tolist(), strict=True)
    rows = [(number, *values, label) for number, (values, label) in enumerate(pairs)]
    frame = SparkSession.builder.getOrCreate().createDataFrame(rows, ["id", *names, "label"])
    training, held_out = frame.where("id % 5 > 0"), frame.where("id % 5 = 0")

    stages = [
        VectorAssembler(inputCols=names, outputCol="measurements"),
        StandardScaler(inputCol="measurements", outputCol="features", withMean=True),
        KerasEstimator(network(len(names)), epochs=args.epochs, batchSize=32),
    ]
    fitted = Pipeline(stages=stages).fit(training)
    with tempfile.TemporaryDirectory() as folder:
        if args.save or sc.master.startswith("local"):
            path = args.save or f"file://{folder}/pipeline"
            fitted.save(path)
            fitted = PipelineModel.load(path)

    scored = fitted.transform(held_out).cache()
    scored.select("id", "label", "prediction", "probability").show(5, truncate=False)
    accuracy = MulticlassClassificationEvaluator(metricName="accuracy").evaluate(scored)
    area = BinaryClassificationEvaluator().evaluate(scored)
    print(f"on {scored.count()} held-out rows: accuracy {accuracy:.4f}, AUC {area:.4f}")


if __name__ == "__main__":
    main()
