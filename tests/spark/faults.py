"""Makes things happen inside real workers at an exact step, and looks at what a run leaves."""

import contextlib
import gc
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path
from types import SimpleNamespace

import psutil
from pyspark import cloudpickle

from tfspark import TriggerOr
from tfspark.distributed.driver_client import DriverClient
from tfspark.distributed.messages import Heartbeat
from tfspark.distributed.rpc import Channel
from tfspark.triggers import Trigger
from tfspark.worker import reporting
from tfspark.worker.step import StepRunner

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # workers may be unable to import it


def with_events(end_trigger, events, folder, rank=0):
    """``end_trigger``, and ``events[n]()`` called in one worker, once, after step n."""
    driver, folder = os.getpid(), str(folder)

    class Events(Trigger):
        def fires(self, position):
            marker = Path(folder, f"event-{position.steps}")
            is_chosen = os.getpid() != driver and own_rank() == rank
            if is_chosen and position.steps in events and not marker.exists():
                marker.write_text(str(os.getpid()))
                events[position.steps]()
            return False

    return TriggerOr(Events(), end_trigger)


def own_rank():
    """On a worker's main thread: its rank. Elsewhere, None."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    starts = (frame for frame in frames if frame.f_code.co_name == "run_worker")
    return next((frame.f_locals["worker"].rank for frame in starts), None)


def hang():
    threading.Event().wait()


def set_reporting_clock(seconds):
    """In worker 0: stop the clock that makes snapshots due, and report every step at once."""
    reporting.time = SimpleNamespace(**{**vars(time), "monotonic": lambda: seconds})
    reporting._REPORT_SECONDS = 0


def die_in_the_next_gather():
    """In a worker: finish one all-gather, and be killed in the next, while its peer waits."""
    (runner,) = (each for each in gc.get_objects() if type(each) is StepRunner)
    communicator = runner._communicator
    gather = communicator.all_gather

    def die(array):
        communicator.all_gather = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        return gather(array)

    communicator.all_gather = die


def wait_for_stop():
    """In worker 0: block until the driver has asked it to stop."""
    (driver,) = (each for each in gc.get_objects() if type(each) is DriverClient)
    eventually(lambda: driver.wants_stop, 120)


def wait_for_heartbeats(count):
    """In a worker: block until it has sent so many more."""
    send, sent = Channel.send, []
    Channel.send = lambda channel, message: sent.append(type(message)) or send(channel, message)
    eventually(lambda: sent.count(Heartbeat) >= count, 120)


@contextlib.contextmanager
def slots_held(sc, count, folder):
    """Another job keeps so many task slots busy. It yields the file whose creation frees them."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    release = folder / "release"

    def occupy(number):
        (folder / f"held-{number}").touch()
        eventually(release.exists, 300)

    other = threading.Thread(target=sc.parallelize(range(count), count).foreach, args=[occupy])
    other.start()
    try:
        eventually(lambda: len(list(folder.glob("held-*"))) == count, 120)
        yield release
    finally:
        release.touch()
        other.join()


def our_processes():
    """The fork servers and workers that this process's Spark has started.

    A fork server outlives the Python worker that started it, and is then no descendant of ours.
    Its last argument is the pid of PySpark's daemon, which is one.
    """
    owners = {str(child.pid) for child in psutil.Process().children(recursive=True)}
    found = []
    for pid in psutil.pids():
        try:
            command = (process := psutil.Process(pid)).cmdline()
        except psutil.Error:
            continue
        if "tfspark.worker.fork_server" in command and command[-1] in owners:
            found.append(process)
    return found


def executor_jvm():
    """In a worker: its executor. That need not be an ancestor, as ``our_processes`` explains."""
    daemon = psutil.Process(int(psutil.Process().cmdline()[-1]))
    return next(parent for parent in daemon.parents() if parent.name() == "java")


def leftovers(sc):
    """Workers, listening ports, and spooled or shared-memory files."""
    processes = our_processes()
    found = [process for process in processes if process.parent() in processes]
    for process in (psutil.Process(), *processes):
        found += [c for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
    scratch = sc.range(1, numSlices=1).map(lambda _: os.environ["SPARK_LOCAL_DIRS"]).first()
    return {
        *map(str, (*found, *Path(scratch).glob("tfspark-*"), *Path("/dev/shm").glob("mpich_*")))
    }


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.1)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
