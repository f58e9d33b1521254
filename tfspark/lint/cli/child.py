"""The process that checks one target: ``python -m tfspark.lint.cli.child FOLDER``.

The folder holds the target, and gets the result. The process imports TensorFlow no sooner than the
user's code does, which may first set the environment.
"""

import contextlib
import inspect
import json
import os
import pickle
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NoReturn

from wrapt import register_post_import_hook

from tfspark import lint
from tfspark.errors import ShapeError
from tfspark.lint import api
from tfspark.lint.build_errors import CODE, as_finding, gist, raised_at
from tfspark.lint.cli import local_spark, notebook, sandbox
from tfspark.lint.cli.targets import CheckResult, Target
from tfspark.lint.findings import errors_first
from tfspark.lint.graph.frames import calling_line
from tfspark.lint.scripts import hooks
from tfspark.lint.scripts.script_run import CannotCheck, ScriptRun
from tfspark.lint.scripts.sources import Sources
from tfspark.lint.stand_ins.calls import StandIns, is_missing_data
from tfspark.lint.suppression import is_silenced
from tfspark.tracebacks import SourceLine, user_line

_NOTHING = (
    "nothing to check: it reached no fit, evaluate, Session.run, GradientTape step or TFOptimizer; "
    "to check a function that returns a loss, write FILE.py:FUNCTION"
)
_NO_SANDBOX = (
    "not run, since this system allows no sandbox ({}); allow user namespaces, or pass "
    "--no-sandbox to run it with its side effects"
)


class TargetRunner:
    """Executes a target, with its training intercepted."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        target: Target = pickle.loads((self._folder / "target.pickle").read_bytes())
        self._target, self._result = target, os.open(self._folder / "result.json", os.O_WRONLY)
        self._run = ScriptRun(target.batch_sizes, target.ignore, target.timeout, self._end)
        self._late = CannotCheck(f"it reached no new step in {target.timeout} s (see --timeout)")

    def start(self) -> NoReturn:
        try:
            if self._target.has_sandbox:
                used = (os.path.dirname(self._target.path), "~", tempfile.gettempdir())
                sandbox.enter(self._folder, [Path(os.path.expanduser(path)) for path in used])
        except OSError as error:
            self._exit(CheckResult(error=_NO_SANDBOX.format(error)))
        try:
            self._execute()
        except (Exception, SystemExit) as error:
            self._end(error)
        self._end(None)

    def _execute(self) -> None:
        target = self._target
        if target.kind == "stored":
            from tfspark.lint.cli.stored import check_stored

            self._run.add(check_stored(target))
            return
        lint.preflight = self._preflight
        register_post_import_hook(self._disarm, "tfspark.train.optimizer")
        local_spark.enforce()
        hooks.install(self._run)
        self._run.transformers += [StandIns(self._run)] if target.has_stand_ins else []
        signal.signal(signal.SIGALRM, lambda *_: self._end(self._late))
        signal.alarm(target.timeout)
        os.environ["MPLBACKEND"] = "Agg"  # a plot's window would wait for the user
        sys.argv = [target.path, *target.arguments]
        sys.path.insert(0, os.path.dirname(target.path))
        sources = Sources(target.edited)
        if target.kind == "script":
            sources.run(target.path, "__main__")
        elif target.kind == "notebook":
            os.chdir(os.path.dirname(target.path))  # as Jupyter does
            cells = notebook.read_cells(target.path, target.edited.get(target.path))
            sources.run(target.path, "__main__", cells)
        else:
            self._call(sources.run(target.path, "__shape_lint__"), str(target.function))

    def _call(self, names: dict[str, Any], name: str) -> None:
        import tensorflow.compat.v1 as tf

        function = names.get(name)
        if not callable(function):
            raise CannotCheck(f"the file has no function {name!r}")
        spec = inspect.getfullargspec(function)
        if len(spec.args) > len(spec.defaults or ()):
            raise CannotCheck(f"{name} must take no arguments; let it make its own placeholders")
        tf.disable_eager_execution()
        loss = function()
        if self._run.checks:
            return  # the function has trained, so its loss was checked with its data
        if not tf.is_symbolic_tensor(loss):
            raise CannotCheck(f"{name} must return the loss tensor, not {type(loss).__name__}")
        sizes, ignore = self._target.batch_sizes, self._target.ignore
        self._run.check(loss, lambda: api.check_shapes(loss, batch_sizes=sizes, ignore=ignore))

    def _preflight(
        self, loss: Any, *, batch_sizes: Iterable[int], ignore: Iterable[str] = (), **feeds: Any
    ) -> None:
        sizes, codes = self._target.batch_sizes or batch_sizes, [*ignore, *self._target.ignore]
        with contextlib.chdir(self._run.folder):
            found = api.training_findings(loss, batch_sizes=sizes, ignore=codes, **feeds)
        self._run.add(found)
        if any(finding.severity == "error" for finding in found):
            self._end(None)  # TFOptimizer would raise here

    def _disarm(self, module: Any) -> None:
        module.TFOptimizer.optimize = lambda *args, **kwargs: self._end(None)

    def _end(self, cause: BaseException | None) -> NoReturn:
        """Ends the process at once, since the script could catch an exception and go on."""
        run = self._run
        try:
            os.chdir(run.folder)
            reason = self._reason(cause)
            while run.stand_ins and run.last_checks and not run.is_checking:
                run.last_checks.pop(0)()
            # What follows a skipped step may fail only because nothing was learned.
            if run.checks and (not reason or (run.skipped_steps and not run.is_checking)):
                result = CheckResult(notes=self._notes(reason), lacks_data=is_missing_data(cause))
            else:
                result = self._target.unchecked(reason or _NOTHING)
                is_final = cause is self._late or not result.skipped
                result = replace(result, lacks_data=bool(reason) and not is_final)
            result = replace(result, findings=errors_first(run.findings))
            self._exit(result, int(bool(reason) and isinstance(cause, SystemExit)))
        except Exception:
            traceback.print_exc()
        os._exit(1)

    def _exit(self, result: CheckResult, status: int = 0) -> NoReturn:
        os.ftruncate(self._result, os.pwrite(self._result, json.dumps(asdict(result)).encode(), 0))
        for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
            with contextlib.suppress(ValueError):  # the script has closed it
                stream.flush()
        os._exit(status)

    def _notes(self, reason: str | None) -> list[str]:
        run, notes = self._run, []
        if run.stand_ins:
            rules = ", ".join(sorted(run.unchecked))
            notes.append(f"used stand-ins from {run.stand_ins[0]}, so could not check for {rules}")
        notes += {f"a model does not run on its stand-ins: {gist(f.message)}" for f in run.doubted}
        return notes + [f"ended early, and no later model was checked: {reason}"] * bool(reason)

    def _reason(self, cause: BaseException | None) -> str | None:
        """Returns why the run is incomplete. A shape error becomes a finding instead."""
        if isinstance(cause, CannotCheck):
            return f"{cause} at {line.place}" if (line := calling_line()) else str(cause)
        if isinstance(cause, SystemExit) and cause.code:
            said = f"with status {cause.code}" if isinstance(cause.code, int) else f"({cause.code})"
            return f"it exited {said}" + ("" if self._run.skipped_steps else " before training")
        return self._raised(cause) if isinstance(cause, Exception) else None

    def _raised(self, error: Exception) -> str | None:
        traceback.print_exception(error)
        if isinstance(error, SyntaxError) and error.filename:
            where: SourceLine | None = SourceLine(error.filename, error.lineno or 1)
            said = error.msg
        else:
            where, said = raised_at(error), gist(str(error))
        fix = "make the shapes agree on this line; what comes after it was not checked"
        found = error.findings if isinstance(error, ShapeError) else [as_finding(error, fix)]
        places = {(finding.filename, finding.line) for finding in self._run.findings}
        new = isinstance(error, ValueError) and (where and (where.path, where.line)) not in places
        if all(found) and self._run.has_errors and not new:
            return None  # it comes from running a model whose mistake has been reported
        is_off = is_silenced(CODE, where, {*self._target.ignore, *self._run.unchecked})
        if all(found) and not is_off:
            self._run.add(list(filter(None, found)))
            return None
        frames = traceback.extract_tb(error.__traceback__)  # pandas may be where it was raised
        where = user_line(f for f in frames if "-packages" not in f.filename) or where
        at = f" at {where.place}" if where else ""
        return f"{type(error).__name__}{at}: {said} (--verbose shows the traceback)"


if __name__ == "__main__":
    TargetRunner(sys.argv[1]).start()
