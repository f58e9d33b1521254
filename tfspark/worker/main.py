"""A worker's entry point: connect to the driver, join the others, train, and report the outcome."""

from __future__ import annotations

import os
import pickle
import shutil
import sys
import traceback
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from tfspark.distributed.bootstrap import create_communicator
from tfspark.distributed.driver_client import DriverClient
from tfspark.distributed.messages import Done, InitialState, Traceback
from tfspark.distributed.rpc import CoordinatorAddress
from tfspark.errors import ClusterError
from tfspark.settings import Settings
from tfspark.worker.config import WorkerConfig
from tfspark.worker.failures import failure_message, has_address_limit, memory_remedy

if TYPE_CHECKING:
    from tfspark.worker.loop import TrainingLoop


@dataclass(frozen=True)
class LaunchConfig:
    """What every worker of a launch is started with."""

    coordinator: CoordinatorAddress
    settings: Settings
    tensorflow_version: str
    config: bytes  # a pickled ``WorkerConfig``, which only a process with TensorFlow can load


@dataclass(frozen=True)
class WorkerContext:
    """What differs between the workers of a launch."""

    rank: int
    spark_host: str
    shard_folder: Path
    shard_key: bytes = field(default=b"", repr=False)  # if the files there are encrypted

    @property
    def name(self) -> str:
        return f"worker {self.rank} on {self.spark_host}"

    def delete_shard_files(self) -> None:
        shutil.rmtree(self.shard_folder, ignore_errors=True)


def run_worker(launch: LaunchConfig, worker: WorkerContext) -> NoReturn:
    describe = partial(failure_message, worker=worker.name, doing="starting")
    driver = DriverClient(launch.coordinator, worker.rank, worker.delete_shard_files, describe)
    loop = None
    try:
        loop = _build_loop(launch, worker, driver)
        loop.run()
        driver.send(Done())
    except Exception as error:
        driver.send(Traceback(traceback.format_exc()[-10_000:]))
        driver.send(describe(error, doing=loop.doing) if loop else describe(error))
    # Exiting now would make the other workers fail too, and their errors could hide this one.
    driver.wait_for_exit()


def _build_loop(launch: LaunchConfig, worker: WorkerContext, driver: DriverClient) -> TrainingLoop:
    _require_tensorflow(launch.tensorflow_version, worker.spark_host)
    from tfspark.worker.loop import TrainingLoop

    config: WorkerConfig = pickle.loads(launch.config)
    config = replace(config, gpus=os.environ["CUDA_VISIBLE_DEVICES"])
    shards = config.open_shards(worker.shard_folder, worker.rank, worker.shard_key)
    worker.delete_shard_files()  # they are mapped, and now even SIGKILL leaves no file
    communicator = create_communicator(driver, worker.rank, worker.spark_host, launch.settings)
    state = communicator.broadcast(driver.receive(InitialState) if worker.rank == 0 else None)
    return TrainingLoop(config, state, shards, communicator, driver)


def _require_tensorflow(wanted: str, host: str) -> None:
    remedy = f"`pip install tensorflow=={wanted}` there, or point PYSPARK_PYTHON at one that has it"
    try:
        from tensorflow import __version__ as found
    except ImportError as error:
        if has_address_limit():
            remedy = memory_remedy()
        raise ClusterError(
            f"{sys.executable} on {host} cannot import TensorFlow ({str(error)[-200:]}); {remedy}"
        ) from None
    if found.split(".")[:2] != wanted.split(".")[:2]:
        raise ClusterError(
            f"the driver has TensorFlow {wanted}, but {sys.executable} on {host} has {found}; "
            + remedy
        )
