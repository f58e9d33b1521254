"""The routing of ids and rows, against NumPy's indexing of whole tables."""

import ml_dtypes
import numpy as np
import pytest

from tests.partitioner.threads import ThreadCommunicator, on_threads
from tfspark.compiler.step_spec import GradientSpec
from tfspark.distributed import row_exchange
from tfspark.distributed.row_routing import RowRouter, owned_rows
from tfspark.distributed.sparse_rows import SparseRows


@pytest.fixture(autouse=True, params=["messages", "shared memory", "small slots"])
def transport(request, monkeypatch):
    monkeypatch.setattr(ThreadCommunicator, "is_one_host", request.param != "messages")
    monkeypatch.setattr(row_exchange, "_ALIGNED_BYTES", 40)
    if request.param == "small slots":  # which only some of the messages fit
        monkeypatch.setattr(row_exchange, "_SLOT_BYTES", 250)


def own(tables, communicator):
    place = communicator.rank, communicator.size
    return [each[owned_rows(number, len(each), *place)] for number, each in enumerate(tables)]


def random_ids(rng, tables, workers):
    return [[rng.zipf(1.3, rng.integers(0, 9)) % len(t) for t in tables] for _ in range(workers)]


@pytest.mark.parametrize("seed", range(12))
def test_rows_come_from_their_owners(seed):
    rng, workers = np.random.default_rng(seed), 1 + seed % 4
    kinds = [((), "float32"), ((3,), "float32"), ((3,), ml_dtypes.bfloat16), ((2, 2), "float64")]
    tables = [
        rng.integers(0, 9, (rng.integers(1, 40), *kinds[kind][0])).astype(kinds[kind][1])
        for kind in rng.integers(0, len(kinds), 6)
    ]
    steps = [random_ids(rng, tables, workers) for _ in range(4)]

    def work(communicator):
        router, shards = RowRouter(communicator, dict(enumerate(tables))), own(tables, communicator)
        for ids in steps:
            request = router.request(mine := ids[communicator.rank])
            given = list(map(np.ndarray.__getitem__, shards, request.wanted))
            expected = list(map(np.ndarray.__getitem__, tables, mine))
            np.testing.assert_equal(router.deliver(request, given), expected)

    on_threads(workers, work)


@pytest.mark.parametrize("are_split", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_gradient_rows_reach_their_owners_or_every_worker(seed, are_split):
    rng, workers = np.random.default_rng(seed), 1 + seed % 4
    tables = [rng.integers(0, 9, shape).astype("f4") for shape in [(7,), (30, 3), (2, 2, 2)]]
    specs = [
        GradientSpec(
            f"{n}", each.shape, "", f"rows{n}", "", f"ids{n}", stack=n if are_split else None
        )
        for n, each in enumerate(tables)
    ]
    steps = [random_ids(rng, tables, workers) for _ in range(4)]

    def work(communicator):
        sparse = SparseRows(specs, np.dtype("f4"), communicator, compress=False)
        for ids in steps:
            pairs = zip(tables, ids[communicator.rank], strict=True)
            sparse.add((each for table, at in pairs for each in (at, table[at])), 1, True)
            sparse.post(counts := np.zeros(sparse.counts_size))
            communicator.all_reduce(counts)
            sparse.collect(counts)
            expected = list(map(np.zeros_like, tables))
            for sums, table, *places in zip(expected, tables, *ids, strict=True):
                np.add.at(sums, at := np.concatenate(places), table[at])
            totals = sparse.totals()
            for n, sums in enumerate(own(expected, communicator) if are_split else expected):
                np.subtract.at(sums, totals[f"ids{n}"], totals[f"rows{n}"])
                assert not sums.any()

    on_threads(workers, work)


def test_a_frequent_id_is_asked_for_once_and_an_idle_worker_still_serves():
    def work(communicator):
        router = RowRouter(communicator, dict(enumerate(np.zeros((3, 9), np.int8))))
        request = router.request([np.zeros(100, int)] * 3 if communicator.rank else None)
        assert router.request(None) is None
        return [each.tolist() for each in request.wanted]

    assert on_threads(3, work) == [[[0, 0], [], []], [[], [0, 0], []], [[], [], [0, 0]]]
