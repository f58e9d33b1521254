import pytest


@pytest.fixture
def spark(sc):
    from pyspark.sql import SparkSession

    return SparkSession.builder.getOrCreate()
