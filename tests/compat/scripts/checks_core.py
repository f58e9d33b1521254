"""Orca's and TFPark's numbers, against NumPy and against Keras in this process."""

from checking import *

import os
import warnings

import pytest
from zoo.orca.learn.tf.estimator import Estimator
from zoo.orca.learn.utils import convert_predict_rdd_to_dataframe, find_latest_checkpoint
from zoo.tfpark import KerasModel, TFNet
from zoo.util.tf import export_tf, get_checkpoint_state, load_tf_checkpoint, save_tf_checkpoint

import tfspark

layers = tf.keras.layers


def check_orca_casts_int64_clips_each_gradient_and_keeps_summaries():
    graph = Ratings()
    estimator = Estimator.from_graph(
        **graph.parts,
        optimizer=tf.train.GradientDescentOptimizer(1.0),
        clip_norm=0.05,
        clip_value=0.03,
        model_dir="clipped",
    )
    assert estimator.get_train_summary("Loss") is None
    data = tf.data.Dataset.from_tensor_slices((*IDS.T, CLASSES))
    estimator.fit(data, batch_size=16, validation_data=data, checkpoint_trigger="EveryEpoch")
    _, loss, gradients = graph.in_numpy()
    assert min(map(np.linalg.norm, gradients)) > 0.05
    steps = [np.clip(0.05 * each / np.linalg.norm(each), -0.03, 0.03) for each in gradients]
    expected = [TABLE - steps[0], BIAS - steps[1]]
    close(estimator.sess.run(graph.weights), expected)
    close([row[:2] for row in estimator.get_train_summary("Loss")], [[1, loss]])
    close(estimator.get_validation_summary("loss")[0][1], graph.in_numpy(*expected)[1])
    assert len(os.listdir("clipped/summaries")) == 1
    assert find_latest_checkpoint("clipped", "tf") == ("clipped", None, 1)


def check_orca_refuses_lossy_casts_and_mixed_data():
    graph = Ratings()
    estimator = Estimator.from_graph(**graph.parts, optimizer=tf.train.AdamOptimizer())
    for wrong in (IDS[:, 1] + 2**32, IDS[:, 1] + 0.5):
        x = IDS[:, 0], wrong
        for data in (tf.data.Dataset.from_tensor_slices((x, CLASSES)), {"x": x, "y": CLASSES}):
            with pytest.raises(tfspark.DataError, match=r"item.*cannot hold"):
                estimator.fit(data)
    frame, features = ratings(), ["user", "item"]
    with pytest.raises(ValueError, match="needs label_cols"):
        estimator.fit(frame, feature_cols=features)
    with pytest.raises(TypeError, match="must be a DataFrame"):
        estimator.fit(frame, feature_cols=features, label_cols=["label"], validation_data=[1])


def check_orca_binds_columns_by_name():
    graph, frame = Ratings(), ratings()
    estimator = Estimator.from_graph(
        **graph.parts, outputs=graph.logits, optimizer=tf.train.GradientDescentOptimizer(1.0)
    )
    named = {"item": IDS[:, 1], "user": IDS[:, 0]}
    with warnings.catch_warnings():
        warnings.simplefilter("error", tfspark.TFSparkWarning)
        estimator.fit(frame, batch_size=16, feature_cols=["item", "user"], label_cols=["label"])
        gradients = graph.in_numpy()[2]
        expected = [TABLE - gradients[0], BIAS - gradients[1]]
        close(estimator.sess.run(graph.weights), expected)
        logits, loss, _ = graph.in_numpy(*expected)
        close(estimator.evaluate({"x": named, "y": CLASSES}), {"loss": loss})
        flat = tf.data.Dataset.from_tensor_slices({"label": CLASSES, **named})
        close(np.array(estimator.predict(flat).collect()), logits)
    renamed = frame.withColumnRenamed("item", "film")
    with pytest.raises(ValueError, match=r"columns \['film'\] feeds which of \['item'\]"):
        estimator.evaluate(renamed, feature_cols=["film", "user"], label_cols=["label"])
    with pytest.raises(ValueError, match=r"2 columns, but the estimator feeds \['user', 'item', "):
        estimator.fit({"x": IDS[:, 0], "y": CLASSES})


def check_keras_trains_an_embedding_as_fit_does():
    model, reference = twins(
        lambda: compiled(
            [layers.Embedding(5, 2, input_length=2), layers.Flatten(), layers.Dense(1)]
        )
    )
    KerasModel(model).fit(IDS, Y, 8, distributed=True, shuffle=False)
    reference.fit(IDS, Y, 8, shuffle=False, verbose=0)
    close(model.get_weights(), reference.get_weights())


def check_keras_metrics_are_named_and_computed_as_in_keras():
    def build():
        features = layers.Input((3,))
        hidden = layers.Dense(2, activity_regularizer="l2")(features)
        outputs = [layers.Dense(2, "softmax", name="p")(hidden), layers.Dense(1, name="q")(hidden)]
        model = tf.keras.Model(features, outputs)
        model.add_loss(tf.reduce_mean(hidden**2))
        model.add_metric(hidden, name="hidden", aggregation="mean")
        metrics = {"p": "accuracy", "q": ["mae", tf.keras.metrics.RootMeanSquaredError(name="r")]}
        model.compile("sgd", ["sparse_categorical_crossentropy", "mse"], metrics=metrics)
        return model

    model, reference = twins(build)
    found = KerasModel(model).evaluate(X, [CLASSES, Y], distributed=True)
    close(dict(found), evaluated(reference, X, [CLASSES, Y]))
    assert found["p_accuracy"] == found.get("p_acc Top1Accuracy") == found["p_acc"]
    assert "q_accuracy" not in found
    # Keras must still be able to run the model, after tfspark has traced it.
    close(model.train_on_batch(X, [CLASSES, Y]), reference.train_on_batch(X, [CLASSES, Y]))


def check_a_vector_metric_hides_no_other():
    precision = tf.keras.metrics.Precision
    metrics = [precision([0.3, 0.6], name="precision"), precision(0.45, name="precision_1")]
    model = compiled([layers.Dense(1, "sigmoid")], loss="binary_crossentropy", metrics=metrics)
    found = KerasModel(model).evaluate(X, CLASSES, distributed=True)
    chances = model.predict(X)[:, 0]
    for name, least in {"precision[0]": 0.3, "precision[1]": 0.6, "precision_1": 0.45}.items():
        close(found[name], CLASSES[chances > least].sum() / max(1, (chances > least).sum()))


def check_tf_checkpoints_on_any_file_system():
    weight = tf.Variable(1.0)
    with tf.Session() as session:
        for value, folder in enumerate([os.path.abspath("plain"), "memory://zoo/remote"]):
            assert get_checkpoint_state(folder) is None
            weight.load(value, session)
            save_tf_checkpoint(session, f"{folder}/model")
            weight.load(9, session)
            save_tf_checkpoint(session, f"{folder}/model.9", tf.train.Saver())
            state = get_checkpoint_state(folder)
            assert [state.model_checkpoint_path] == [f"{folder}/model.9"]
            assert list(state.all_model_checkpoint_paths) == [f"{folder}/model.9"]
            load_tf_checkpoint(session, f"{folder}/model")
            assert session.run(weight) == value
        os.rename("plain", "layers=[64, 32]")
        load_tf_checkpoint(session, "layers=[64, 32]/model.9")
        assert session.run(weight) == 9


def check_tfnet_backward():
    x, ids = tf.placeholder(tf.float32, [None, 3]), tf.placeholder(tf.int32, [None, 1])
    weights = tf.Variable(X[:3], dtype=tf.float32)
    output = tf.tanh(x @ weights) + tf.cast(ids, tf.float32)
    with tf.Session() as session:
        session.run(weights.initializer)
        net = TFNet.from_session(session, [x, ids], [output], generate_backward=True)
    close(net.forward([X, IDS[:, :1]]), np.tanh(X @ X[:3]) + IDS[:, :1])
    expected = (X * (1 - np.tanh(X @ X[:3]) ** 2)) @ X[:3].T
    close(net.backward([X, IDS[:, :1]], X), [expected, np.zeros((16, 1))])


def check_a_frozen_graph_keeps_the_place_of_an_unused_input():
    unused, x = (tf.placeholder(tf.float32, [None], name) for name in ("unused", "x"))
    with tf.Session() as session:
        export_tf(session, "dropped", [unused, x], [2 * x])
    close(TFNet.from_export_folder("dropped").forward([X[1], X[0]]), 2 * X[0])


def check_an_rdd_of_predictions_becomes_a_column():
    frame = ratings()
    for predict, read in [
        (lambda row: np.array(row.item), lambda cell: cell),
        (lambda row: np.array([0, row.item]), lambda cell: cell.toArray()[1]),
        (lambda row: np.full((1, 2), row.item), lambda cell: cell[0][1]),
        (lambda row: [np.ones(2), np.array(row.item)], lambda cell: cell[1].toArray()[0]),
    ]:
        rows = convert_predict_rdd_to_dataframe(frame, frame.rdd.map(predict)).collect()
        assert [read(row.prediction) for row in rows] == IDS[:, 1].tolist()


def check_metrics_keep_the_names_given_to_compile():
    def hits(labels, scores):
        return tf.keras.metrics.binary_accuracy(labels, scores)

    inputs = layers.Input([3])
    model = tf.keras.Model(inputs, [layers.Dense(1, "sigmoid", name=n)(inputs) for n in "pq"])
    plain = [["accuracy", "mape"], ["mae", "AUC", hits]]
    model.compile("sgd", "binary_crossentropy", plain, weighted_metrics=["mae"])
    names = ["p_accuracy", "p_mape", "p_mae", "q_mae", "q_auc", "q_hits", "q_weighted_mae"]
    labels = [CLASSES[:, None].astype(np.float32)] * 2
    dataset = tfspark.TFDataset.from_ndarrays((X, labels), 16, val_tensors=(X, labels))
    stop = tfspark.TriggerOr(tfspark.MaxEpoch(1), tfspark.EarlyStopping("val_p_accuracy"))
    (epoch,) = tfspark.TFOptimizer.from_keras(model, dataset).optimize(stop).epochs
    found = tfspark.TFPredictor.from_keras(model).evaluate((X, labels))
    assert [name for name in found if "loss" not in name] == names
    close([epoch[f"val_{name}"] for name in names], [found[name] for name in names])
    assert set(names) < set(epoch)
    for distributed in (False, True):
        listed = KerasModel(model).evaluate(X, labels, distributed=distributed)
        assert set(listed) == set(model.metrics_names)
        close([listed[name] for name in names], [found[name] for name in names])


run_checks(globals())
