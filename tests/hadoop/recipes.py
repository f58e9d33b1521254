"""The manual's recipes for YARN. Run as a program, it packs the last commit by the first."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
JARS, PACKED = ROOT / "build" / "hadoop" / "jars", ROOT / "build" / "hadoop" / "packed"


def recipe(words):
    """The one shell block of the manual that has these words."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "clusters.md").read_text(), re.DOTALL)
    (found,) = (block for block in blocks if words in block)
    return found


def pack():
    shutil.rmtree(PACKED, ignore_errors=True)
    subprocess.run(["git", "clone", "--quiet", ROOT, PACKED], check=True)
    environment = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PIP_CONSTRAINT": str(ROOT / "constraints.txt"),
        "PIP_QUIET": "1",
        "PYTHONPATH": "",
    }
    subprocess.run(["sh", "-ec", recipe("venv-pack")], cwd=PACKED, env=environment, check=True)


if __name__ == "__main__":
    pack()
