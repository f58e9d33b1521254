"""The program that the manual's recipes submit. It leaves what it found in HDFS."""

import logging
import logging.handlers

import keras
import numpy as np
import pandas as pd
import psutil
from pyspark.sql import SparkSession

from tfspark import MaxEpoch, TFDataset, TFOptimizer, TFPredictor, TrainSummary, init_nncontext

X = np.random.default_rng(0).normal(size=(60, 2)).astype(np.float32)
Y = (X @ [2.0, -3.0]).astype(np.float32)


def new_model():
    start = keras.initializers.Constant(0.5)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer=start)])
    model.compile(keras.optimizers.SGD(0.05, momentum=0.5), "mse")
    return model


class LoseContainer(keras.callbacks.Callback):
    """Kills one of this application's executors after the first epoch."""

    def __init__(self, application):
        self._words = {"--executor-id", application}

    def on_epoch_end(self, epoch, logs):
        if epoch == 0:
            found = psutil.process_iter(["name", "cmdline"])
            jvms = (each for each in found if each.info["name"] == "java")
            next(each for each in jvms if self._words <= set(each.info["cmdline"])).kill()


def main():
    logging.getLogger("tfspark").addHandler(log := logging.handlers.BufferingHandler(1000))
    sc, spark = init_nncontext(), SparkSession.builder.getOrCreate()
    root = f"hdfs:///{sc.getConf().get('spark.submit.deployMode')}"
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "label": Y})
    spark.createDataFrame(table).coalesce(1).write.parquet(f"{root}/records")
    dataset = TFDataset.from_parquet(
        f"{root}/records", ["a", "b"], "label", batch_size=16, shuffle=False
    )

    first = TFOptimizer.from_keras(new_model(), dataset, num_workers=2, model_dir=f"{root}/model")
    first.set_train_summary(TrainSummary(root, "logs"))
    first.optimize(MaxEpoch(2), callbacks=[LoseContainer(sc.applicationId)])

    second = TFOptimizer.from_keras(model := new_model(), dataset, num_workers=2)
    second.load_checkpoint(f"{root}/model")
    second.optimize(MaxEpoch(3))
    second.export_saved_model(f"{root}/export")
    scored = TFPredictor.from_keras(model).predict(
        spark.read.parquet(f"{root}/records"), ["a", "b"]
    )
    scored.write.parquet(f"{root}/scores")
    lines = [[record.getMessage()] for record in log.buffer]
    spark.createDataFrame(lines, "line string").coalesce(1).write.parquet(f"{root}/log")


if __name__ == "__main__":
    main()
