"""Runs a command as a user without root: ``unshare --mount python without_root.py COMMAND...``

Python, the project or the test's folder may lie below a folder that only root can enter. In this
process's own mount namespace, such a folder is replaced by an open one that holds only those.
"""

import os
import pwd
import subprocess
import sys
from pathlib import Path

USER = pwd.getpwnam("daemon").pw_uid  # Spark needs a user who has a name


def main():
    needed = (sys.base_prefix, sys.prefix, Path(__file__).parents[2], Path.cwd().parent)
    handles = {Path(path).resolve(): os.open(path, os.O_RDONLY) for path in needed}
    folder = os.getcwd()
    for path, handle in sorted(handles.items()):
        for above in reversed(path.parents):
            if above.exists() and not above.stat().st_mode & 1:
                subprocess.run(
                    ["mount", "-t", "tmpfs", "-o", "mode=755", "none", above], check=True
                )
        if not path.exists():
            path.mkdir(parents=True)
            source = f"/proc/{os.getpid()}/fd/{handle}"
            subprocess.run(["mount", "--no-canonicalize", "--bind", source, path], check=True)
    os.chdir(folder)
    os.setgroups([])
    os.setgid(USER)
    os.setuid(USER)
    os.execv(sys.argv[1], sys.argv[1:])


if __name__ == "__main__":
    main()
