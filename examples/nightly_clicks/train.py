"""One night of a click model: it starts from yesterday's model, and meets new ads.

Run it with --day 1, then 2, and so on. It simulates that day's log, trains on it, exports the model
and scores the next day's log. A night that was cut short goes on from its last checkpoint.
"""

import argparse
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # before TensorFlow is imported

import keras
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from tfspark import MaxEpoch, TFDataset, TFOptimizer, TFPredictor, init_nncontext

FEATURES = ["ad", "site"]
ADS, NEW_ADS_A_DAY, SITES = 2000, 100, 50


def click_log(spark: SparkSession, day: int, rows: int) -> DataFrame:
    """Each ad and each site has an appeal of its own. Every day, the oldest ads make way."""

    def draw(purpose: str, *keys: str) -> F.Column:
        return F.pmod(F.xxhash64(F.lit(purpose), *keys), F.lit(10**6)) / 10**6

    ad = F.floor(draw(f"ad {day}", "id") * ADS) + day * NEW_ADS_A_DAY
    site = F.floor(draw(f"site {day}", "id") * SITES)
    log = spark.range(rows).withColumns({"ad": F.format_string("ad-%d", ad), "site": site})
    logit = 6 * draw("appeal", "ad") + 2 * draw("appeal", "site") - 4
    clicked = draw(f"click {day}", "id") < 1 / (1 + F.exp(-logit))
    return log.select(*FEATURES, clicked.cast("float").alias("clicked"))


def click_model(dataset: TFDataset) -> keras.Model:
    """The layers have names, by which tomorrow's model finds their weights and vocabularies."""
    kinds = {"ad": keras.layers.StringLookup, "site": keras.layers.IntegerLookup}
    inputs, rows = {}, []
    for name, kind in kinds.items():
        lookup = kind(name=f"{name}_ids")
        dataset.adapt(lookup, name)
        inputs[name] = keras.Input((), dtype=lookup.vocabulary_dtype, name=name)
        table = keras.layers.Embedding(lookup.vocabulary_size(), 4, name=f"{name}s")
        rows.append(table(lookup(inputs[name])))
    output = keras.layers.Dense(1, "sigmoid", name="click")(keras.layers.Concatenate()(rows))
    model = keras.Model(inputs, output)
    metrics = [keras.metrics.AUC(name="auc")]
    model.compile(keras.optimizers.Adagrad(2.0), "binary_crossentropy", metrics=metrics)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--day", type=int, default=1)
    parser.add_argument("--rows", type=int, default=10_000, help="in each day's log")
    parser.add_argument("--model-dir", default="logs/nightly_clicks")
    args = parser.parse_args()
    if args.day < 1 or args.rows < 1:
        parser.error("--day and --rows must be at least 1")
    today, yesterday = (f"{args.model_dir}/day-{day}" for day in (args.day, args.day - 1))

    spark = SparkSession(init_nncontext("Nightly clicks"))
    keras.utils.set_random_seed(args.day)
    log = click_log(spark, args.day, args.rows)
    dataset = TFDataset.from_dataframe(log, FEATURES, "clicked", batch_size=100, seed=args.day)
    model = click_model(dataset)
    optimizer = TFOptimizer.from_keras(model, dataset, model_dir=f"{today}/checkpoints")
    try:
        optimizer.load_checkpoint(f"{today}/checkpoints")
    except FileNotFoundError:  # this night has not begun
        if args.day > 1:
            report = optimizer.warm_start(f"{yesterday}/checkpoints")
            print(f"{report.moved['ads/embeddings']} ads are new")
    optimizer.optimize(MaxEpoch(1))
    optimizer.export_saved_model(f"{today}/model")

    predictor, tomorrow = TFPredictor.from_keras(model), click_log(spark, args.day + 1, args.rows)
    predictor.predict(tomorrow, FEATURES).write.parquet(f"{today}/scores", mode="overwrite")
    figures = predictor.evaluate(tomorrow, feature_cols=FEATURES, labels_cols="clicked")
    print(f"AUC on the next day's log: {figures['auc']:.3f}")


if __name__ == "__main__":
    main()
