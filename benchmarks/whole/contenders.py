"""Runs one contender on one job: ``contenders.py JOB NAME FOLDER``. The last line is its figures.

A contender trains for one epoch on two cores, and then scores the table. Its clock starts once
the driver has imported its framework and Spark has run a first task.

A job's file has ``RECORDS``, ``BATCH``, ``FEATURES``, the ``ADAPTED`` ones among them, the names of
its ``CONTENDERS`` and ``PARTS``, and the functions of clicks.py. ``mapped`` adds a dataset's maps.
"""

import importlib
import json
import sys
import time

from pyspark.sql import SparkSession

MODULES = {"PyTorch": "with_torch"} | dict.fromkeys(
    ["TFOptimizer", "KerasModel", "KerasEstimator", "Keras"], "with_keras"
)


def main(job_name: str, name: str, folder: str) -> None:
    job, module = map(importlib.import_module, (job_name, MODULES.get(name, "parts")))
    settings = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"}
    spark = SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()
    spark.range(2).rdd.count()
    start = time.time()
    figures = module.RUNS[name](job, spark, folder)
    if (score := figures.pop("score", None)) is not None:
        figures["training"] = time.time() - start
        score(spark.read.parquet(folder)).write.format("noop").mode("overwrite").save()
        figures["scoring"] = time.time() - start - figures["training"]
    print(json.dumps({"start": start, "end": time.time(), **figures}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
