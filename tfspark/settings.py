"""Our own settings, read from the Spark configuration under ``spark.tfspark.``."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

SLOT_TIMEOUT = "spark.tfspark.slotTimeout"
HEARTBEAT_TIMEOUT = "spark.tfspark.heartbeatTimeout"
INTERFACE = "spark.tfspark.interface"
PORT_RANGE = "spark.tfspark.portRange"

Ports = tuple[int, int] | None  # first and last

_ENCRYPTION = (
    "spark.network.crypto.enabled",
    "spark.authenticate.enableSaslEncryption",
    "spark.ssl.rpc.enabled",
)
_UNITS = {"": 1.0, "ms": 1e-3, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}


@dataclass(frozen=True)
class Settings:
    slot_timeout: float
    heartbeat_timeout: float
    task_cpus: int
    interface: str | None
    ports: Ports
    encrypts: bool  # whether Spark encrypts its own traffic

    @classmethod
    def of(cls, pairs: Iterable[tuple[str, str]]) -> Settings:
        """From ``SparkConf.getAll()``."""
        conf = dict(pairs)
        return cls(
            slot_timeout=_seconds(SLOT_TIMEOUT, conf.get(SLOT_TIMEOUT, "120s")),
            heartbeat_timeout=_seconds(HEARTBEAT_TIMEOUT, conf.get(HEARTBEAT_TIMEOUT, "60s")),
            task_cpus=max(1, int(float(conf.get("spark.task.cpus", "1")))),
            interface=conf.get(INTERFACE) or None,
            ports=_ports(conf[PORT_RANGE]) if conf.get(PORT_RANGE) else None,
            encrypts=any(conf.get(key, "").lower() == "true" for key in _ENCRYPTION),
        )


def _seconds(key: str, text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]*)", text.strip().lower())
    if not match or match[2] not in _UNITS or not float(match[1]):
        raise ValueError(f"{key} must be a time, such as 90s or 5min, not {text!r}")
    return float(match[1]) * _UNITS[match[2]]


def _ports(text: str) -> Ports:
    match = re.fullmatch(r"(\d+) *[-:] *(\d+)", text.strip())
    if not match or not 0 < int(match[1]) <= int(match[2]) < 65536:
        raise ValueError(
            f"{PORT_RANGE} must be a range of ports, such as 40000-40100, not {text!r}"
        )
    return int(match[1]), int(match[2])
