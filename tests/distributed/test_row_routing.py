"""The routing of ids and rows, against NumPy's indexing of whole tables."""

import ml_dtypes
import numpy as np
import pytest

from tests.partitioner.threads import on_threads
from tfspark.distributed import row_routing
from tfspark.distributed.row_routing import Channel, RowRouter, owned_rows


def own(tables, communicator):
    place = communicator.rank, communicator.size
    return [each[owned_rows(number, len(each), *place)] for number, each in enumerate(tables)]


@pytest.mark.parametrize("seed", range(12))
def test_rows_come_from_their_owners_and_gradients_go_back(seed, monkeypatch):
    monkeypatch.setattr(row_routing, "_PACKED_BYTES", 20)
    rng, workers = np.random.default_rng(seed), 1 + seed % 4
    kinds = [((), "float32"), ((3,), "float32"), ((3,), ml_dtypes.bfloat16), ((2, 2), "float64")]
    tables = [
        rng.integers(0, 9, (rng.integers(1, 40), *kinds[kind][0])).astype(kinds[kind][1])
        for kind in rng.integers(0, len(kinds), 6)
    ]
    ids = [[rng.zipf(1.3, rng.integers(0, 9)) % len(t) for t in tables] for _ in range(workers)]

    def work(communicator):
        channels = [Channel(number, each.shape, each.dtype) for number, each in enumerate(tables)]
        router, mine = RowRouter(communicator, channels), ids[communicator.rank]
        shards = own(tables, communicator)
        request = router.request(mine)
        rows = router.deliver(request, list(map(np.ndarray.__getitem__, shards, request.wanted)))
        np.testing.assert_equal(rows, list(map(np.ndarray.__getitem__, tables, mine)))
        for shard, places, values in zip(shards, *router.send(mine, rows), strict=True):
            np.add.at(shard, places, values)
        np.testing.assert_equal(shards, own(expected, communicator))

    expected = [each.copy() for each in tables]
    for each in ids:
        for table, before, places in zip(expected, tables, each, strict=True):
            np.add.at(table, places, before[places])
    on_threads(workers, work)


def test_a_frequent_id_is_asked_for_once_and_an_idle_worker_still_serves():
    def work(communicator):
        router = RowRouter(communicator, [Channel(n, (9,), np.dtype("int8")) for n in range(3)])
        request = router.request([np.zeros(100, int)] * 3 if communicator.rank else None)
        assert router.request(None) is None
        return [each.tolist() for each in request.wanted]

    assert on_threads(3, work) == [[[0, 0], [], []], [[], [0, 0], []], [[], [], [0, 0]]]
