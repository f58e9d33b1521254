import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyspark.sql import Row

from tfspark.data.binding import Named, bind, named
from tfspark.data.schema import BadValue, FieldSpec, Schema

pytestmark = pytest.mark.filterwarnings("error::tfspark.TFSparkWarning")


def paired(columns, inputs, **options):
    pairs = bind(list(map(named, columns)), list(map(named, inputs)), **options)
    return {inputs[number]: columns[column] for number, column in pairs.items()}


@given(st.lists(st.text("abAB_", min_size=1), min_size=1, unique=True), st.data())
def test_names_bind_in_any_order_but_only_if_all_agree(inputs, data):
    columns = data.draw(st.permutations(inputs))
    assert paired(columns, inputs) == {name: name for name in inputs}
    if len(inputs) > 1:
        with pytest.raises(ValueError, match=r"which of the columns \['other'\] feeds"):
            paired(["other", *columns[1:]], inputs)


def test_the_refusal_shows_what_is_left_and_the_remedy():
    words = r"\['n'\] feeds which of \['visits'\]: \['AGE'\] bind by name.*as a dict"
    for columns in (["n", "AGE"], ["AGE", "n"]):
        with pytest.raises(ValueError, match=words):
            paired(columns, ["age", "visits"])


def test_positions_alone_bind_only_if_the_inputs_have_an_order():
    assert paired(["p", "q"], ["a", "b"]) == {"a": "p", "b": "q"}
    assert paired(["p"], ["a"], is_ordered=False) == {"a": "p"}
    assert paired(["a", "label"], ["a", "y"], needed=[0]) == {"a": "a", "y": "label"}
    with pytest.raises(ValueError, match="no names agree, and their order cannot be relied on"):
        paired(["p", "q"], ["a", "b"], is_ordered=False)


def test_an_array_without_a_name_keeps_its_place_beside_named_ones():
    inputs = list(map(named, "aby"))
    assert bind([named("b"), named("a"), Named("input_2")], inputs) == {0: 1, 1: 0, 2: 2}
    with pytest.raises(ValueError, match="cannot tell"):
        bind([Named("input_0"), named("b"), named("a")], inputs)


def test_a_made_up_name_binds_nothing():
    columns = [Named("input_0"), Named("input_1")]
    assert bind(columns, [named("input_1"), named("input_2")]) == {0: 0, 1: 1}


def test_a_row_is_read_wholly_by_name_or_wholly_by_position():
    schema = Schema([FieldSpec(name, (), "float32") for name in ("age", "spend")])
    assert schema.values(Row(spend=2, age=1)) == schema.values(Row(p=1, q=2)) == [1, 2]
    for row in (Row(cost=2, age=1), Row(age=1, id=7, cost=2)):
        with pytest.raises(BadValue, match=r"'spend' .* match only some of the inputs' names"):
            schema.values(row)
    usual = Schema([FieldSpec(n, (), "float32", is_named=False) for n in ("features", "labels")])
    assert usual.values(Row(features=1, label=2)) == [1, 2]
