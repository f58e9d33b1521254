"""Checks on the other processes of this host."""

import os
import socket
import struct

import psutil


def is_own_user(connection: socket.socket) -> bool:
    """Any local user can bind or connect to an abstract socket, so each end checks the other."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return struct.unpack("3i", credentials)[1] == os.geteuid()


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
