import pytest

from tfspark.compiler import large_tables
from tfspark.compiler.passes.split_tables import rewriting
from tfspark.frontends.keras import update_steps
from tfspark.worker import table_shards


@pytest.fixture(autouse=True)
def small_tables_are_split(monkeypatch):
    monkeypatch.setattr(large_tables, "_LARGE", 50)
    monkeypatch.setattr(rewriting, "_LEAST_TOTAL", 50)
    monkeypatch.setattr(update_steps, "_LEAST_FUSED", 48)
    monkeypatch.setattr(table_shards, "_CHUNK_BYTES", 100)
