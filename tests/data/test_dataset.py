import pytest
import tensorflow.compat.v1 as tf

from tests.harness import assert_short
from tfspark import DataError, TFDataset
from tfspark.dataset import distributed


def test_tensors_keep_the_batch_axis_and_are_made_once_for_each_graph(sc, graph):
    dataset = TFDataset.from_rdd(
        sc.emptyRDD(), ["an image", "id"], [[2, None], []], [tf.uint8, tf.int64]
    )
    image, number = dataset.tensors
    assert (image.shape.as_list(), image.dtype) == ([None, 2, None], tf.uint8)
    assert (number.shape.as_list(), number.dtype) == ([None], tf.int64)
    assert dataset.tensors[0] is image
    assert dataset.batch_size == 32
    with tf.Graph().as_default() as other:
        assert dataset.tensors[0].graph is other


def test_the_declared_structure_is_kept(sc, graph):
    features = {"b": (tf.float32, [2]), "a": [(tf.int32, []), (tf.string, [])]}
    dataset = TFDataset.from_rdd(sc.emptyRDD(), features=features, labels=(tf.int32, []))
    assert dataset.feature_tensors["a"][1].dtype == tf.string
    assert dataset.label_tensors is dataset.tensors[1]
    assert dataset.input_names == ({"b": "b", "a": ["list_input_0", "list_input_1"]}, "input1")
    assert dataset.output_shapes[0]["b"] == [None, 2]
    assert dataset.tensor_structure[0]["b"] == tf.TensorSpec([2], tf.float32, "b")


def test_a_hard_coded_size_is_the_batch_over_the_slots(sc, graph):
    dataset = TFDataset.from_rdd(
        sc.emptyRDD(), ["x"], [[2]], batch_size=12, hard_code_batch_size=True
    )
    assert dataset.tensors[0].shape == [4, 2]


def test_the_graph_can_still_be_exported(sc, graph, caplog):
    TFDataset.from_rdd(sc.emptyRDD(), ["x"], [[2]]).tensors  # noqa: B018
    assert not tf.train.export_meta_graph().collection_def
    assert not caplog.records


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"names": ["a"], "shapes": [[], []]}, "1 names, 2 shapes"),
        ({"names": ["a", "a"], "shapes": [[], []]}, "two inputs are named 'a'"),
        ({"names": "a", "shapes": [[]]}, "names must be a list"),
        ({"shapes": [28, 28]}, "shape of 'features' must be a list"),
        ({"shapes": [[-1, 2]]}, "None where it varies"),
        ({"shapes": [[]], "types": ["float99"]}, "the type of 'features'"),
        ({"shapes": [[]], "batch_size": 0}, "batch_size must be a whole number"),
        ({"shapes": [[]], "batch_size": 2, "batch_per_thread": 2}, "not both"),
        ({"labels": (tf.int32, [])}, "labels= goes with features="),
    ],
)
def test_bad_declarations(sc, arguments, message):
    with pytest.raises(ValueError, match=message):
        TFDataset.from_rdd(sc.emptyRDD(), **arguments)


def test_a_list_is_not_an_rdd():
    with pytest.raises(TypeError, match=r"sc\.parallelize"):
        TFDataset.from_rdd([[1]], shapes=[[]])


def test_a_bad_record_is_placed_in_the_whole_rdd(sc):
    rdd = sc.parallelize(range(30), 3).map(lambda n: [n + 0.5 * (n in (17, 25))])
    with pytest.raises(
        DataError, match=r"training record 17 .*'id' is declared int32 \[\].*17\.5"
    ) as error:
        len(TFDataset.from_rdd(rdd, ["id"], [[]], [tf.int32]))
    assert_short(error, lines=1)


def test_an_exception_in_the_users_function_points_at_it(sc):
    rdd = sc.parallelize(range(4), 2).map(lambda n: [1 / (n - 3)])
    with pytest.raises(
        DataError, match=r"(?s)ZeroDivisionError.*test_dataset.py.*1 / \(n - 3\)"
    ) as error:
        len(TFDataset.from_rdd(rdd, ["x"], [[]]))
    assert_short(error)


def test_an_exception_before_a_shuffle_is_one_line_too(sc):
    rdd = sc.parallelize(range(4), 2).map(lambda n: [int("seven")]).repartition(2)
    with pytest.raises(DataError, match=r"ValueError: invalid literal.*seven") as error:
        len(TFDataset.from_rdd(rdd, ["x"], [[]]))
    assert_short(error, lines=1)


def test_a_fingerprint_follows_the_records_and_not_their_layout(sc):
    def fingerprint(records, partitions):
        dataset = TFDataset.from_rdd(sc.parallelize(records, partitions), shapes=[[None], []])
        return distributed(dataset).splits["training"].fingerprint()

    records = [([-0.5 * n] * n, str(n)) for n in range(9)]
    assert fingerprint(records, 1) == fingerprint(records[::-1], 3)
    assert fingerprint(records, 1) != fingerprint([*records[:-1], ([-4.0] * 8, "9")], 1)
