"""PyTorch under Spark's ``TorchDistributor``, tuned.

Each worker reads half of the files into memory with Arrow, and shuffles only those. Scoring takes
Spark's Arrow batches as they are, which is quicker than ``predict_batch_udf``.
"""

import functools
import importlib
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from pyspark.ml.torch.distributor import TorchDistributor

SCORED_ROWS = 1024


def vocabularies_of(job, folder):
    found = {}
    for name in job.ADAPTED:
        counts = pq.read_table(folder, columns=[name])[name].value_counts()
        order = pc.array_sort_indices(counts.field("counts"), order="descending")
        found[name] = counts.field("values").take(order[: job.TABLE_ROWS - 1])
    return found


def batches_of(job, table, vocabularies, is_training):
    """Returns a function from rows to the model's inputs. Id 0 is for unknown strings."""
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for name, known in vocabularies.items():
        ids = pc.index_in(columns[name], known).fill_null(-1)
        columns[name] = pc.add(ids, pa.scalar(1, pa.int32()))
    batch = job.torch_batches(pa.table(columns), is_training)
    return lambda rows: map(torch.from_numpy, batch(rows))


def train(job_name, folder, vocabularies, path):
    job = importlib.import_module(job_name)
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo")
    rank, workers = torch.distributed.get_rank(), torch.distributed.get_world_size()
    table = pq.read_table(sorted(Path(folder).iterdir())[rank::workers], use_threads=False)
    batch, labels = batches_of(job, table, vocabularies, True), table["label"].to_numpy()
    model, make_optimizer = job.torch_model()
    parallel = torch.nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
    optimizer, losses, started = make_optimizer(model.parameters()), [], time.time()
    steps = -(-pq.ParquetDataset(folder).read(columns=[]).num_rows // job.BATCH)
    for rows in np.array_split(np.random.permutation(len(labels)), steps):
        logits, wanted = parallel(*batch(rows))[:, 0], torch.from_numpy(labels[rows])
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, wanted)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    figures = {"loss": float(np.mean(losses)), "steps": time.time() - started}
    if rank == 0:
        torch.save(model.state_dict(), path)
    return figures


@functools.cache
def loaded(job_name, path):
    torch.set_num_threads(1)
    model, _ = importlib.import_module(job_name).torch_model()
    model.load_state_dict(torch.load(path, mmap=True), assign=True)
    return model.eval()


def predict(job_name, vocabularies, path, arrow_batches):
    job, model = importlib.import_module(job_name), loaded(job_name, path)
    table = pa.Table.from_batches(arrow_batches)  # so that each vocabulary is hashed only once
    batch = batches_of(job, table, vocabularies, False)
    with torch.inference_mode():
        for rows in np.array_split(np.arange(len(table)), -(-len(table) // SCORED_ROWS)):
            yield pa.record_batch([model(*batch(rows))[:, 0].numpy()], ["prediction"])


def with_distributor(job, spark, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    path, vocabularies = f"{tempfile.mkdtemp()}/model.pt", vocabularies_of(job, folder)
    distributor = TorchDistributor(num_processes=2, local_mode=True, use_gpu=False)
    figures = distributor.run(train, job.__name__, folder, vocabularies, path)
    task = functools.partial(predict, job.__name__, vocabularies, path)
    return figures | {
        "score": lambda frame: frame.select(job.FEATURES).mapInArrow(task, "prediction float")
    }


RUNS = {"PyTorch": with_distributor}
