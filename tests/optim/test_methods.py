import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfspark
from tests.harness import assert_same, classification, classifier, in_one_process, in_order
from tests.worker.solo import train_alone
from tfspark import (
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Ftrl,
    Poly,
    RMSprop,
    Step,
)

REFERENCE = json.loads((Path(__file__).parent / "bigdl-reference.json").read_text())
ARRAYS = np.float32(REFERENCE["X"]), np.float32(REFERENCE["y"])


def regression(x, y, **options):
    w, b = (
        tf.get_variable(
            name, initializer=tf.constant(REFERENCE["initial"][name], x.dtype), **options
        )
        for name in "wb"
    )
    return tf.reduce_mean(tf.square(tf.linalg.matvec(x, w) + b - y))


def test_the_reference_is_whole():
    assert len(REFERENCE["cases"]) == 27


@pytest.mark.parametrize("use_resource", [True, False])
@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda case: case["name"])
def test_every_step_matches_bigdl(case, use_resource):
    method = getattr(tfspark, case["method"])(**case["kwargs"])
    steps = train_alone(lambda x, y: regression(x, y, use_resource=use_resource), ARRAYS, method, 5)
    for found, expected in zip(steps, case["steps"], strict=True):
        assert_same(found, expected)


def test_adam_matches_tensorflows():
    arrays = classification(16)
    expected = in_one_process(
        classifier, arrays, in_order(16, 16, 20), tf.train.AdamOptimizer(0.05).minimize
    )
    assert_same(train_alone(classifier, arrays, Adam(0.05), 20)[-1], expected)


def test_adamw_decays_apart_from_the_gradient():
    x, y = (array.astype(np.float64) for array in ARRAYS)
    x = np.column_stack([x, np.ones(len(x))])
    w = np.array(REFERENCE["initial"]["w"] + REFERENCE["initial"]["b"])
    mean = square = 0
    for t, found in enumerate(train_alone(regression, ARRAYS, AdamW(0.1, weightdecay=0.3), 5), 1):
        gradient = 2 * x.T @ (x @ w - y) / len(x)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        w = w * (1 - 0.1 * 0.3) - 0.1 * mean / (1 - 0.9**t) / np.sqrt(square / (1 - 0.999**t))
        assert_same(found, {"w": w[:3], "b": w[3:]})


def test_sgd_takes_rates_and_decays_for_each_element():
    rates, decays = np.array([1, 0, 2, 0.5]), np.array([0.1, 0.2, 0, 0.4])
    (plain,) = train_alone(regression, ARRAYS, SGD(0.1), 1)
    (found,) = train_alone(
        regression, ARRAYS, SGD(0.1, learningrates=rates, weightdecays=decays), 1
    )
    start = np.array(REFERENCE["initial"]["w"] + REFERENCE["initial"]["b"])
    expected = start - rates * (
        start - np.concatenate([plain["w"], plain["b"]]) + 0.1 * decays * start
    )
    assert_same(found, {"w": expected[:3], "b": expected[3:]})
    with pytest.raises(ValueError, match=r"learningrates has 2 numbers.*4 elements"):
        train_alone(regression, ARRAYS, SGD(learningrates=[1, 2]), 1)


def test_a_prefix_that_selects_nothing_is_refused():
    with pytest.raises(ValueError, match="the prefix 'bias' in optim_method selects no"):
        train_alone(regression, ARRAYS, {"": SGD(), "bias": Adam()}, 1)


WITH_A_RATE = [SGD, Adam, AdamW, Adagrad, Adamax, RMSprop, Ftrl]


@pytest.mark.parametrize("kind", WITH_A_RATE)
def test_every_method_follows_a_schedule_down_to_zero(kind):
    steps = train_alone(regression, ARRAYS, kind(0.1, learningrate_schedule=Poly(1, 2)), 4)
    (constant,) = train_alone(regression, ARRAYS, kind(0.1), 1)
    assert_same(steps[0], constant, 0)
    assert not np.array_equal(steps[1]["w"], steps[0]["w"])
    assert_same(steps[3], steps[1], 0)


@pytest.mark.parametrize("kind", [*WITH_A_RATE, Adadelta])
def test_a_zero_gradient_is_harmless(kind):
    x, y = ARRAYS
    weights = train_alone(regression, (x * np.float32([1, 0, 1]), y), kind(), 2)[-1]
    assert np.isfinite(weights["w"]).all()


@pytest.mark.parametrize("kind", [*WITH_A_RATE, Adadelta])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-5), (np.float16, 1e-2)])
def test_other_precisions(kind, dtype, tolerance):
    expected = train_alone(regression, ARRAYS, kind(0.1), 3)[-1]
    found = train_alone(regression, [array.astype(dtype) for array in ARRAYS], kind(0.1), 3)[-1]
    assert found["w"].dtype == dtype
    assert_same(found, expected, tolerance)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SGD(-1), "learningrate must be a number at least 0"),
        (lambda: SGD(momentum=0.9, nesterov=True), "dampening=0"),
        (lambda: Adam(beta1=1), "beta1 must be a number at least 0 and below 1"),
        (lambda: Adam("0.1"), "not '0.1'"),
        (lambda: Ftrl(learningrate_power=0.5), "at most 0"),
        (lambda: Adam(learningrate_schedule=Step), "must be a schedule"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
