"""Checks one target in a child process, which the target's code is free to change or to crash."""

import pickle
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from tfspark.lint.cli.targets import CheckResult, Target
from tfspark.lint.findings import errors_first


def check_in_child(target: Target, verbose: bool) -> CheckResult:
    """Runs a script as it is. Only if that fails does it run again, with stand-ins."""
    first = _check(target, verbose)
    if not first.lacks_data:
        return first
    second = _check(replace(target, has_stand_ins=True), verbose)
    findings = {finding._key: finding for finding in (*second.findings, *first.findings)}
    return first if second.skipped else replace(second, findings=errors_first(findings.values()))


def _check(target: Target, verbose: bool) -> CheckResult:
    with tempfile.TemporaryDirectory(prefix="shape-lint-") as folder:
        saved, log = Path(folder, "result.json"), Path(folder, "output.log")
        saved.touch()
        Path(folder, "target.pickle").write_bytes(pickle.dumps(target))
        status = run_child(folder, None if verbose else str(log))
        if text := saved.read_text():
            result = CheckResult.loads(text)
        else:
            result = target.unchecked(f"its process ended with status {status}")
        if status and not verbose:  # a script that gives up, as argparse does, has printed why
            lines = log.read_text("utf-8", "replace").splitlines()[-10:]
            result.notes.extend(["\n  ".join(["its last output:", *lines])] if lines else [])
        return result


def run_child(folder: str, log: str | None) -> int:
    """Returns the child's exit status. Its output goes to the file ``log``, or to stderr."""
    # -P keeps the working directory off the child's path, as `python script.py` does.
    command = [sys.executable, "-P", "-m", "tfspark.lint.cli.child", folder]
    with open(log, "wb") if log else nullcontext(sys.stderr) as output:
        return subprocess.call(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
