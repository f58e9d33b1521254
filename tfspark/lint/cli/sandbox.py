"""Moves a process into Linux namespaces, from which nothing that it does reaches the outside.

Every folder becomes an overlay that keeps its changes in memory, and that cuts off the Unix sockets
and named pipes in it. The network is a new loopback device. All processes end with the first.
"""

import ctypes
import errno
import os
import re
import shutil
import signal
import socket
import struct
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tfspark.lint.patching import wrap

_NAMESPACES = 0x7C020000  # network, PID, user, IPC, host name and mount
_READ_ONLY, _BIND, _RECURSIVE, _PRIVATE, _DETACH = 0x1, 0x1000, 0x4000, 0x40000, 0x2
_PARENT_DEATH_SIGNAL, _NO_NEW_PRIVILEGES, _MOUNT_SETATTR, _SET_INTERFACE_FLAGS = 1, 38, 442, 0x8914
_FILE_CAPABILITIES = 0xFF  # root keeps its rights over other users' files, and loses the rest
_DEVICES = {Path("/dev", name) for name in ("full", "null", "random", "urandom", "zero")}
_LARGEST_COPY = 2**22


def enter(scratch: Path, used: Iterable[Path]) -> None:
    """Returns in a descendant inside the sandbox. This process waits, and exits as that one does.

    ``scratch`` is a folder to build in, and ``used`` are folders that are likely to be written to.
    Raises OSError where the kernel refuses.
    """
    if sys.platform != "linux":
        raise OSError("it needs Linux")
    import fcntl

    folder, user = Path.cwd(), os.getuid()
    # An overlay cannot change what lies below another user's folder, unless it starts there.
    starts = {_foreign_folder(path.resolve()) for path in (folder, *used) if user and path.exists()}
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _unshare()
    if first := os.fork():
        _exit_with(first)
    _libc("prctl", _PARENT_DEATH_SIGNAL, signal.SIGKILL)
    os.setsid()
    _change_root(scratch, sorted(starts - {Path("/")}))
    os.chdir(folder)
    socket.sethostname("localhost")
    with socket.socket() as device:
        fcntl.ioctl(device, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", 1))
    kept = 0 if user else _FILE_CAPABILITIES
    _libc("capset", struct.pack("Ii", 0x20080522, 0), struct.pack("2I16x", kept, kept))
    _libc("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    if script := os.fork():  # process 1 ignores signals, so the script gets a process of its own
        _exit_with(script)
    for name in ("rename", "replace"):
        wrap(os, name, _move)


def _unshare() -> None:
    """Returns in a child with new namespaces. Only its parent can map more ids than its own."""
    _libc("prctl", _PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if not (child := os.fork()):
        _libc("prctl", _PARENT_DEATH_SIGNAL, signal.SIGKILL)
        _libc("unshare", _NAMESPACES)
        return os.kill(os.getpid(), signal.SIGSTOP)
    state = os.waitid(os.P_PID, child, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    if state and state.si_code == os.CLD_STOPPED:
        Path(f"/proc/{child}/setgroups").write_text("deny")
        for name, own in (("uid_map", os.getuid()), ("gid_map", os.getgid())):
            every = re.sub(r"(\d+) +\d+ +", r"\1 \1 ", Path("/proc/self", name).read_text())
            Path(f"/proc/{child}", name).write_text(f"{own} {own} 1" if os.getuid() else every)
        os.kill(child, signal.SIGCONT)
    _exit_with(child)


def _exit_with(child: int) -> None:
    while (ended := os.wait())[0] != child:  # process 1 also inherits the orphans
        pass
    status = os.waitstatus_to_exitcode(ended[1])
    os._exit(status if status >= 0 else 128 - status)


def _foreign_folder(path: Path) -> Path:
    owners = ((above, above.stat()) for above in (path, *path.parents))
    own = (os.getuid(), os.getgid())
    return next((above for above, of in owners if (of.st_uid, of.st_gid) != own), Path("/"))


def _change_root(scratch: Path, starts: list[Path]) -> None:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    points = (re.sub(rb"\\(\d{3})", lambda m: bytes([int(m[1], 8)]), s.split()[4]) for s in lines)
    # The kernel refuses an overlay of a folder that has mounts below it.
    split = {Path("/dev"), *(a for point in points for a in Path(os.fsdecode(point)).parents)}
    _libc("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)
    _libc("mount", "tmpfs", scratch, "tmpfs", 0, None)
    os.chdir(scratch)
    os.mkdir("root")
    _libc("mount", "tmpfs", "root", "tmpfs", 0, None)
    for path in (Path("/"), *(start for start in starts if start not in split)):
        _mirror(path, split)
    os.chdir("root")
    with suppress(PermissionError):  # a container that masks parts of /proc allows no new one
        _libc("mount", "proc", "proc", "proc", _READ_ONLY, None)
    _libc("pivot_root", ".", ".")
    _libc("umount2", ".", _DETACH)


def _mirror(path: Path, split: set[Path]) -> None:
    """Makes a path appear under ``root``. Sockets, pipes and most devices are left out."""
    copy = Path(f"root{path}")
    if path.is_symlink():
        copy.symlink_to(path.readlink())
    elif path.is_file() and path.stat().st_size <= _LARGEST_COPY:
        shutil.copy2(path, copy)
    elif path.is_file() or path in _DEVICES or path in (Path("/proc"), Path("/sys")):
        (copy.mkdir if path.is_dir() else copy.touch)()
        _libc("mount", path, copy, None, _BIND | _RECURSIVE, None)
        read_only = struct.pack("Q24x", _READ_ONLY)
        _libc("syscall", _MOUNT_SETATTR, -100, copy, 0x8000, read_only, 32)  # and those below it
    elif path in split:
        copy.mkdir(exist_ok=True)
        for entry in path.iterdir():
            with suppress(OSError):  # what cannot be read or overlaid stays out of sight
                _mirror(entry, split)
    elif path.is_dir():
        copy.mkdir(exist_ok=True)
        upper, work = (os.path.basename(tempfile.mkdtemp(dir=".")) for _ in range(2))
        os.chmod(upper, path.stat().st_mode | 0o700)
        lower = re.sub(r"([\\,:])", r"\\\1", str(path))
        options = f"lowerdir={lower},upperdir={upper},workdir={work},userxattr"
        _libc("mount", "overlay", copy, "overlay", 0, options)


def _move(rename: Any, src: Any, dst: Any, **folders: Any) -> None:
    """The kernel renames nothing between two overlays, and no folder from outside."""
    try:
        rename(src, dst, **folders)
    except OSError as error:
        if error.errno != errno.EXDEV or folders:
            raise
        (shutil.copytree if os.path.isdir(src) else shutil.copy2)(src, dst)
        (shutil.rmtree if os.path.isdir(src) else os.remove)(src)


def _libc(name: str, *arguments: Any) -> None:
    given = [os.fsencode(a) if isinstance(a, str | Path) else a for a in arguments]
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    if function(*(ctypes.c_long(a) if isinstance(a, int) else a for a in given)):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
