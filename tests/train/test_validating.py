import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from sklearn import metrics

from tests.harness import (
    assert_same,
    classification,
    classifier,
    dataset_of,
    in_memory,
    logits_of,
    on_spark,
    optimizer_of,
    values,
)
from tfspark import (
    AUC,
    MAE,
    MSE,
    SGD,
    Accuracy,
    EarlyStopping,
    Loss,
    MaxEpoch,
    MaxScore,
    Plateau,
    SeveralIteration,
    TFOptimizer,
    TFSparkWarning,
    Top1Accuracy,
    Top5Accuracy,
    TrainingError,
    TriggerOr,
)

pytestmark = pytest.mark.usefixtures("without_spark")


def with_mask(records, seed):
    mask = np.random.default_rng(seed).integers(2, size=records).astype(np.float32)
    return *classification(records, seed), mask


@pytest.mark.parametrize(("workers", "hard_coded"), [(1, False), (3, False), (2, True)])
def test_metrics_equal_one_pass_over_all_records(sc, graph, workers, hard_coded):
    held_out = with_mask(29, 1)
    x, y, mask = dataset_of(
        sc, with_mask(20, 0), 14, validation=held_out, hard_code_batch_size=hard_coded
    ).tensors
    noise = tf.placeholder(tf.float32, [])
    logits = logits_of(x + noise)
    masked = tf.losses.sparse_softmax_cross_entropy(y, logits, weights=mask)
    other = tf.losses.mean_squared_error(
        x[:, 0], logits[:, 0], weights=tf.cast(x[:, 1] > 0, tf.float32)
    )
    tensors = {
        "masked": masked,
        "other": other,
        "size": tf.reduce_mean(tf.abs(logits)),
        "loss": other + 1,
    }
    loss = masked + tensors["size"]
    optimizer = TFOptimizer(
        loss,
        SGD(0.1),
        val_outputs=[logits],
        val_labels=[y],
        val_method=[Top1Accuracy(), Top5Accuracy(), Accuracy(), Loss()],
        metrics=tensors,
        tensor_with_value={noise: (1.0, 0.0)},
        num_workers=workers,
    )
    (found,) = optimizer.optimize().epochs

    with tf.Graph().as_default(), tf.Session() as session:
        features, labels, weights = map(tf.constant, held_out)
        logits = logits_of(features)
        masked = tf.losses.sparse_softmax_cross_entropy(labels, logits, weights=weights)
        other = tf.losses.mean_squared_error(
            features[:, 0], logits[:, 0], tf.cast(features[:, 1] > 0, tf.float32)
        )
        for variable in tf.global_variables():
            session.run(variable.assign(values(optimizer.sess)[variable.op.name]))
        logits, masked, other = session.run([logits, masked, other])
    accuracy, size = metrics.accuracy_score(held_out[1], logits.argmax(1)), np.abs(logits).mean()
    expected = {
        "Top1Accuracy": accuracy,
        "Top5Accuracy": 1,
        "Accuracy": accuracy,
        "Loss": masked + size,
    }
    expected |= {"masked": masked, "other": other, "size": size, "val_loss": other + 1}
    assert_same({name: found[name] for name in list(found)[4:]}, expected)


def test_scores_under_a_bare_squeeze_with_a_worker_that_has_one_row_or_none(graph):
    features, _, flags = held_out = with_mask(10, 1)
    x, _, flag = in_memory(with_mask(20, 0), 9, validation=held_out).tensors
    chance = tf.squeeze(tf.sigmoid(logits_of(x)[:, :1]))
    loss = tf.reduce_mean(tf.square(chance - flag))
    optimizer = TFOptimizer(
        loss, SGD(0.1), None, chance, flag, [AUC(), MAE(), MSE()], num_workers=3
    )
    (found,) = optimizer.optimize().epochs
    chances = optimizer.sess.run(chance, {x: features})
    assert found["AUC"] == pytest.approx(metrics.roc_auc_score(flags, chances))
    assert found["MAE"] == pytest.approx(metrics.mean_absolute_error(flags, chances))
    assert found["MSE"] == pytest.approx(metrics.mean_squared_error(flags, chances))


def overfitting(sc):
    """The validation labels agree with the training labels only in part, so their loss turns."""
    features, labels = classification(48)
    return dataset_of(
        sc,
        (features, labels),
        16,
        validation=(features, np.where(np.arange(48) % 3, labels, (labels + 1) % 3)),
    )


def test_early_stopping_restores_the_best_weights(sc):
    dataset = overfitting(sc)
    optimizer = optimizer_of(classifier, dataset, SGD(0.5), val_method=Loss())
    stopper = EarlyStopping("Loss", 2, restore_best_weights=True)
    losses = [
        epoch["Loss"] for epoch in optimizer.optimize(TriggerOr(MaxEpoch(50), stopper)).epochs
    ]
    best = int(np.argmin(losses)) + 1
    assert 1 < best == len(losses) - 2
    assert_same(values(optimizer.sess), on_spark(classifier, dataset, 2, best, SGD(0.5)), 0)


def test_plateau_follows_validation(sc):
    method = SGD(0.5, learningrate_schedule=Plateau("val_loss", factor=0, patience=0))
    optimizer = optimizer_of(classifier, overfitting(sc), method, val_method=Loss())
    losses = [epoch["Loss"] for epoch in optimizer.optimize(MaxEpoch(20)).epochs]
    turn = int(np.argmin(losses)) + 1
    assert set(losses[turn:]) == {losses[turn]} != {losses[turn - 1]}


def test_the_checkpoint_trigger_times_validation(graph):
    x, y = in_memory(classification(400), 16, validation=classification(400)).tensors
    logits = logits_of(x)
    loss = tf.losses.sparse_softmax_cross_entropy(y, logits)
    optimizer = TFOptimizer(loss, SGD(0.5), None, [logits], [y], Top1Accuracy())
    (epoch,) = optimizer.optimize(MaxScore(0.7), SeveralIteration(4)).epochs
    assert epoch["Top1Accuracy"] > 0.7
    assert epoch["records"] % 64 == 0


def test_val_split_holds_records_out():
    dataset = in_memory(classification(400), 16)
    (epoch,) = (
        optimizer_of(classifier, dataset, val_method=Loss(), val_split=0.25).optimize().epochs
    )
    assert 270 < epoch["records"] < 330
    assert 0 < epoch["Loss"] < epoch["loss"]


def test_labels_that_a_method_cannot_use(graph):
    x, y = in_memory(classification(20), 16, validation=classification(20)).tensors
    optimizer = TFOptimizer(classifier(x, y), SGD(), None, x, y, MAE())
    with pytest.raises(TrainingError, match=r"MAE got outputs \[N, 4\] and labels \[N\]"):
        optimizer.optimize()


def test_a_nan_validation_value_gets_one_warning_at_the_callers_line():
    features, labels = classification(40)
    spoilt = features.copy()
    spoilt[7, 2] = np.nan
    dataset = in_memory((features, labels), 16, validation=(spoilt, labels))
    optimizer = optimizer_of(classifier, dataset, val_method=Loss())
    with pytest.warns(TFSparkWarning, match="after step 3: 'Loss' is nan. EarlyStopping") as caught:
        history = optimizer.optimize(TriggerOr(MaxEpoch(50), EarlyStopping("val_loss", 3)))
    assert [each.filename for each in caught if each.category is TFSparkWarning] == [__file__]
    assert len(history.epochs) == 3
