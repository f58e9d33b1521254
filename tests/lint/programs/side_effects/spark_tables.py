"""Overwrites tables through Spark, before and after it trains."""

import keras
import numpy as np
from pyspark.sql import SparkSession

spark = SparkSession.builder.master("local[1]").getOrCreate()
spark.range(9).write.mode("overwrite").parquet("runs")
x = np.array(spark.read.parquet("runs").rdd.map(list).collect(), "float32")
model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(x, x)
spark.range(1).write.mode("overwrite").parquet("guesses.parquet")
assert x.shape == (9, 1)
print("ran to its end")
