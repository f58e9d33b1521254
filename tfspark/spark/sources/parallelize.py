"""Distributes blocks that were made on the driver."""

from collections.abc import Iterable

from tfspark.data.blocks import BadRecord, Block, group_by_size, within_limit
from tfspark.data.encoding import Reader
from tfspark.errors import DataError
from tfspark.spark import backends
from tfspark.spark.cached_split import Source, identity_reader

_PARTITION_BYTES = 32 << 20


def parallelize_blocks(
    kind: str, split: str, blocks: Iterable[Block], read: Reader = identity_reader
) -> Source:
    """Returns a source whose partitions are small enough for any executor's heap."""
    backend = backends.current()
    backend.prepare()
    blocks = within_limit(blocks, backend.record_limit())
    groups = group_by_size(blocks, lambda block: block.batch.nbytes, _PARTITION_BYTES)
    try:
        partitions = backend.distribute(groups)
    except BadRecord as bad:
        raise DataError(f"{split} record {bad.index} (counted from 0): {bad}") from None
    return Source(kind, backend, lambda _: partitions, read, is_stored=True)
