"""Carries the control channel through Spark queries, for a client that accepts no connections."""

from __future__ import annotations

import threading
import time
from dataclasses import replace
from functools import partial

from tfspark.distributed import relay
from tfspark.distributed.control_server import ControlServer, Event
from tfspark.distributed.messages import Exchange, PeerLost
from tfspark.distributed.rpc import CoordinatorAddress, Role, connect
from tfspark.errors import ClusterError, TFSparkError
from tfspark.settings import Ports
from tfspark.spark import jobs
from tfspark.spark.backend import Backend
from tfspark.spark.executor import own_executor

# While the driver has had something to say within _BUSY_SECONDS, a courier returns as soon as it
# has a reply. Otherwise it collects messages for _LINGER_SECONDS, so that few queries are run.
_BUSY_SECONDS = 1.5
_REPLY_SECONDS = 0.2
_LINGER_SECONDS = 1.0
_HANG_UP_SECONDS = 5.0


class TunnelledServer(ControlServer):
    """A control server on loopback, whose ``coordinator`` is a relay on one of the executors."""

    def __init__(self, backend: Backend, workers: int) -> None:
        settings = backend.settings()
        super().__init__(
            "127.0.0.1", "127.0.0.1", None, workers, settings.heartbeat_timeout, settings.encrypts
        )
        self._backend, self._own, self._streams = backend, self.coordinator, relay.Streams()
        self._is_ending, self._has_ended = False, threading.Event()
        self._courier: jobs.Job | None = None
        patience = max(settings.heartbeat_timeout, settings.slot_timeout)
        try:
            start = backend.tasks(1, partial(_start_relay, self._own, settings.ports, patience))
            ((host, port),) = jobs.collect(start, "starting the relay", settings.slot_timeout)
        except BaseException:
            super().close()
            raise
        self.coordinator = replace(self._own, host=host, port=port)
        backend.start_thread(self._carry)

    def hang_up(self) -> None:
        super().hang_up()
        self._is_ending = True
        self._has_ended.wait(_HANG_UP_SECONDS)

    def close(self) -> None:
        super().close()
        self._is_ending = True
        if not self._has_ended.wait(_HANG_UP_SECONDS) and self._courier is not None:
            self._courier.cancel()
        self._streams.close()

    def _carry(self) -> None:
        number, spoke, is_last = 0, time.monotonic(), False
        try:
            while not is_last:
                number, is_last, segments = number + 1, self._is_ending, self._streams.take(0.02)
                spoke = time.monotonic() if segments else spoke
                lingers = time.monotonic() - spoke > _BUSY_SECONDS
                seconds = 0 if is_last else _LINGER_SECONDS if lingers else _REPLY_SECONDS
                self._exchange(Exchange(number, segments, seconds, lingers, is_last))
        except (TFSparkError, OSError) as error:
            text = f"the client lost its relay on {self.coordinator.host}: {error}"
            self.events.put(Event(Role.COURIER, 0, PeerLost(text)))
        finally:
            self._has_ended.set()

    def _exchange(self, request: Exchange) -> None:
        task = self._backend.tasks(1, partial(_courier, self.coordinator, request))
        self._courier = jobs.Job(task, "relaying")
        if not (replies := self._courier.wait()):
            raise ClusterError("no reply")
        for segment in () if self._is_ending else replies[0].segments:
            if segment.caller is None:
                self._streams.deliver(segment)
            else:
                role, rank = segment.caller
                self._streams.add(segment.stream, connect(self._own, Role(role), rank))


def _start_relay(own: CoordinatorAddress, ports: Ports, patience: float, _: int) -> tuple[str, int]:
    host = own_executor().host or "127.0.0.1"
    return host, relay.start(host, ports, own, patience)


def _courier(address: CoordinatorAddress, request: Exchange, _: int) -> Exchange | ClusterError:
    try:
        return relay.exchange(address, request)
    except OSError as error:
        return ClusterError(str(error.strerror or error))
