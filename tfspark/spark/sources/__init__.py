"""Data sources. Each ``read_*`` function returns a ``DistributedDataset``.

To add one, give ``base.make_dataset`` each split's ``Source``, as ``tfrecord.py`` does, and give
``TFDataset`` a ``from_*`` method that calls it.

These modules run in Spark's Python workers, and so must not import TensorFlow:
``frame_segments``, ``parquet_row_groups``, ``rdd_readers``, ``schema_scan``, ``tfrecord_format``.
"""
