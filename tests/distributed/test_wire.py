"""A message comes out of the wire format as it went in."""

import io
import struct

import pytest

from tfspark import ClusterError
from tfspark.compiler.partitioner.spec import AllGather
from tfspark.compiler.step_spec import (
    GradientExchange,
    GradientSpec,
    ProgramSpec,
    RunCollectives,
    Stage,
)
from tfspark.distributed import messages, wire
from tfspark.training_progress import EvalResult

RESULT = EvalResult(3, float("inf"), None, (("dict", 0.1), ("Loss", 2.0)))


def read(data):
    return wire.read(io.BytesIO(data).readinto)


EXCHANGE = GradientExchange((GradientSpec("w", (2, 3), "a:0", "b:0"),), "loss:0")
CALLS = {"call": RunCollectives((AllGather(0, None),))}
PROGRAM = ProgramSpec((Stage(("x:0",), ("op",), EXCHANGE),), CALLS, (), "layout:0", None)


@pytest.mark.parametrize(
    "message",
    [
        messages.Heartbeat(),
        messages.Stall(None),
        messages.Output(2, ("a", "größe")),
        messages.Peers((messages.Listening(1, "::1", 4000),)),
        messages.Evaluated(RESULT, {"array": 0.5}),
        messages.Snapshot({"steps": 3}, (RESULT, RESULT), {}, save=True, is_best=False),
        messages.InitialState(b"\0graph", PROGRAM, {}, {}, {}, {}),
    ],
    ids=lambda message: type(message).__name__,
)
def test_a_round_trip(message):
    stream = io.BytesIO()
    wire.write(message, stream.write)
    assert read(stream.getvalue()) == message


@pytest.mark.parametrize("header", [b'{"Unknown": []}', b'{"Done": [1]}', b'{"dict": []}', b"3"])
def test_only_known_messages_are_read(header):
    with pytest.raises(wire.ProtocolError):
        read(struct.pack("!Q", len(header)) + header)


def test_a_failure_is_raised_as_its_public_class():
    class Unreachable(ClusterError):
        pass

    error = messages.Failed.of(Unreachable("cut off")).error()
    assert (type(error), str(error)) == (ClusterError, "cut off")
