"""tfspark's settings, read from the Spark configuration under ``spark.tfspark.``."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass

from tfspark.log import warn

SLOT_TIMEOUT = "spark.tfspark.slotTimeout"
HEARTBEAT_TIMEOUT = "spark.tfspark.heartbeatTimeout"
STALL_TIMEOUT = "spark.tfspark.stallTimeout"
OUTPUT_LINES = "spark.tfspark.outputLinesPerMinute"
INTERFACE = "spark.tfspark.interface"
PORT_RANGE = "spark.tfspark.portRange"
RELAY = "spark.tfspark.relay"
OVERLAP = "spark.tfspark.overlap"
TRUST_STAGES = "spark.tfspark.trustSavedStages"
_KEYS = (
    *(SLOT_TIMEOUT, HEARTBEAT_TIMEOUT, STALL_TIMEOUT, OUTPUT_LINES),
    *(INTERFACE, PORT_RANGE, RELAY, OVERLAP, TRUST_STAGES),
)

Ports = tuple[int, int] | None  # first and last

_ENCRYPTION = (
    "spark.network.crypto.enabled",
    "spark.authenticate.enableSaslEncryption",
    "spark.ssl.rpc.enabled",
)
_UNITS = {"us": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
_TIME = re.compile(rf"(\d+(?:\.\d+)?) *({'|'.join(_UNITS)})?")
_LOCALITY_SECONDS = 3.0  # Spark's default


@dataclass(frozen=True)
class StallLimits:
    """The seconds that a transform may spend on one record."""

    warning: float
    timeout: float


@dataclass(frozen=True)
class Settings:
    slot_timeout: float
    heartbeat_timeout: float
    stall_limits: StallLimits
    output_lines: int  # per minute, from each worker
    task_cpus: int
    interface: str | None
    ports: Ports
    encrypts: bool  # whether Spark encrypts its own traffic
    encrypts_disks: bool  # whether Spark encrypts its own scratch files
    trusts_stages: bool  # whether a loaded stage's graph may write files or run code
    relays: bool  # whether a Spark Connect client must accept no connections
    overlaps: bool  # whether exchanges between hosts run while the graph computes
    decommissions: bool  # whether Spark drains an executor before it goes
    waits_for_locality: bool  # whether a task waits longer than by default for its input's host

    @classmethod
    def of(cls, pairs: Iterable[tuple[str, str]]) -> Settings:
        """Parse the result of ``SparkConf.getAll()``."""
        conf = dict(pairs)
        for key in conf:
            if key.lower().startswith("spark.tfspark.") and key not in _KEYS:
                (nearest,) = difflib.get_close_matches(key, _KEYS, 1, 0)
                warn(f"{key} is not a setting, so it has no effect; did you mean {nearest}?")
        heartbeat = _seconds(HEARTBEAT_TIMEOUT, conf.get(HEARTBEAT_TIMEOUT, "60s"))
        stall = 10 * heartbeat
        if STALL_TIMEOUT in conf:
            stall = _seconds(STALL_TIMEOUT, conf[STALL_TIMEOUT])
        return cls(
            slot_timeout=_seconds(SLOT_TIMEOUT, conf.get(SLOT_TIMEOUT, "120s")),
            heartbeat_timeout=heartbeat,
            # A transform that holds the GIL stops the heartbeats, so the warning must come first.
            stall_limits=StallLimits(min(heartbeat, stall) / 2, stall),
            output_lines=_count(OUTPUT_LINES, conf.get(OUTPUT_LINES, "100")),
            task_cpus=max(1, int(float(conf.get("spark.task.cpus", "1")))),
            interface=conf.get(INTERFACE) or None,
            ports=_ports(conf[PORT_RANGE]) if conf.get(PORT_RANGE) else None,
            encrypts=any(conf.get(key, "").lower() == "true" for key in _ENCRYPTION),
            encrypts_disks=conf.get("spark.io.encryption.enabled", "").lower() == "true",
            trusts_stages=_flag(TRUST_STAGES, conf.get(TRUST_STAGES, "false")),
            relays=_flag(RELAY, conf.get(RELAY, "false")),
            overlaps=_flag(OVERLAP, conf.get(OVERLAP, "true")),
            decommissions=conf.get("spark.decommission.enabled", "").lower() == "true",
            waits_for_locality=any(
                spark_seconds(value) > _LOCALITY_SECONDS
                for key, value in conf.items()
                if key.startswith("spark.locality.wait")
            ),
        )


def spark_seconds(text: str, unit: str = "ms") -> float:
    """A time as Spark's settings write it, or 0 if ``text`` is none. ``unit`` is the default."""
    match = _TIME.fullmatch(text.strip().lower())
    return float(match[1]) * _UNITS[match[2] or unit] if match else 0.0


def spark_bytes(text: str) -> int:
    """A size of memory as Spark's settings write it, by default in megabytes."""
    number, unit = re.findall(r"(\d+)([bkmgtp]?)", text.lower())[0]
    return int(number) << 10 * "bkmgtp".index(unit or "m")


def _seconds(key: str, text: str) -> float:
    if not (seconds := spark_seconds(text, "s")):
        raise ValueError(f"{key} must be a time, such as 90s or 5min, not {text!r}")
    return seconds


def _flag(key: str, text: str) -> bool:
    if text.strip().lower() not in ("true", "false"):
        raise ValueError(f"{key} must be true or false, not {text!r}")
    return text.strip().lower() == "true"


def _count(key: str, text: str) -> int:
    if not text.strip().isdecimal():
        raise ValueError(f"{key} must be a whole number, 0 or more, not {text!r}")
    return int(text)


def _ports(text: str) -> Ports:
    match = re.fullmatch(r"(\d+) *[-:] *(\d+)", text.strip())
    if not match or not 0 < int(match[1]) <= int(match[2]) < 65536:
        raise ValueError(
            f"{PORT_RANGE} must be a range of ports, such as 40000-40100, not {text!r}"
        )
    return int(match[1]), int(match[2])
