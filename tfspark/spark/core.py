"""The classes that only a classic PySpark has. Import them from here.

Apache's ``pyspark-client`` has neither them nor Py4J. There each is a class without instances, so
that ``isinstance``, ``except`` and annotations need no second form.
"""

__all__ = ["RDD", "Broadcast", "Py4JJavaError", "SparkContext"]

try:
    from py4j.protocol import Py4JJavaError
    from pyspark import RDD, Broadcast, SparkContext
except ImportError:

    class RDD: ...  # type: ignore[no-redef]

    class Broadcast: ...  # type: ignore[no-redef]

    class SparkContext:  # type: ignore[no-redef]
        _active_spark_context = _gateway = None

    class Py4JJavaError(Exception): ...  # type: ignore[no-redef]
