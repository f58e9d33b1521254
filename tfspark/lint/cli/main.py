"""The command line. Each target is checked in a process of its own."""

import argparse
import inspect
import io
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tfspark.lint.cli import fixing
from tfspark.lint.cli.discovery import expand, locate, uses_tensorflow
from tfspark.lint.cli.formats import FORMATS
from tfspark.lint.cli.process import check_in_child
from tfspark.lint.cli.settings import check_selectors, settings_for
from tfspark.lint.cli.targets import CheckResult, Target
from tfspark.lint.rules import RULES, checked_codes
from tfspark.lint.scripts.script_run import CannotCheck

_DESCRIPTION = """\
Finds shape mistakes in a TensorFlow or Keras program before it is trained.

shape-lint runs each script in a sandbox, with no network and with its writes discarded. It
checks each fit, evaluate, train_on_batch, Session.run, GradientTape step or TFOptimizer, and
never trains. Stand-ins replace the downloads and the files that are missing. A script that
uses Spark gets a local one, whatever master it names."""

_EPILOG = """\
targets:
  train.py [-- ARGUMENTS]   a training script
  train.ipynb               a notebook
  .                         the training scripts and notebooks in a folder
  model.py:build_loss       a function with no arguments that returns a loss tensor
  export/ --loss NAME       a SavedModel, or a .meta, .pb or .pbtxt graph; nothing is executed

settings: select, ignore and exclude under [tool.shape-lint] in pyproject.toml

exit status: 0 clean, 1 findings (with --diff: fixes), 2 bad arguments or no sandbox.
A script that cannot be checked is skipped, which gives 2 only with --strict."""


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a finding quotes the user's line
        sys.stdout.reconfigure(errors="backslashreplace")
    own = list(sys.argv[1:] if arguments is None else arguments)
    at = own.index("--") if "--" in own else len(own)
    parser = _parser()
    options = parser.parse_intermixed_args(own[:at])
    if not (options.explain or options.targets):
        parser.error("give something to check, or --explain CODE")
    try:
        if options.explain:
            (code,) = checked_codes([options.explain])
            print(f"{code}: {inspect.getdoc(RULES[code])}")
            return 0
        check_selectors([*options.select, *options.ignore])
        names = list(dict.fromkeys(found for name in options.targets for found in expand(name)))
        # Two scripts may share the module that a fix edits.
        with ThreadPoolExecutor(1 if options.fix else options.jobs) as pool:
            results = pool.map(lambda name: _check(name, own[at + 1 :], options), names)
            return _report(list(zip(names, results, strict=True)), options)
    except ValueError as error:
        parser.exit(2, f"shape-lint: {error}\n")
    except KeyboardInterrupt:
        return 130


def _report(checked: list[tuple[str, CheckResult]], options: argparse.Namespace) -> int:
    for name, result in checked:
        fixes = result.fixes
        done = f"{'would fix' if options.diff else 'fixed'} {fixes} error{'s' * (fixes > 1)}"
        skipped = result.skipped and f"skipped: {result.skipped}"
        for said in filter(None, (result.error, skipped, *result.notes, fixes and done)):
            print(f"shape-lint: {name}: {said}", file=sys.stderr)
    skips = sum(bool(result.skipped) for _, result in checked)
    unchecked = any(result.error for _, result in checked) or (skips and options.strict)
    if options.diff:
        edited = {path: text for _, result in checked for path, text in result.edited.items()}
        sys.stdout.writelines(fixing.diff(edited))
        return 2 if unchecked else int(bool(edited))
    findings = list(dict.fromkeys(f for _, result in checked for f in result.findings))
    if text := FORMATS[options.format](findings):
        print(text)
    if options.format == "text" and not (findings or unchecked):
        counts = f"{len(checked) - skips} checked, {skips} skipped"
        print(f"shape-lint: {counts if skips or not checked else 'no findings'}")
    return 2 if unchecked else int(bool(findings))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="shape-lint",
        usage="%(prog)s [options] TARGET... [-- script arguments]",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("targets", nargs="*", metavar="TARGET", help="see below")
    add("--loss", metavar="NAME", help="the loss of a stored graph: a tensor or signature output")
    add(
        "--batch-size",
        type=_positive,
        action="append",
        metavar="N",
        help="judge this many rows for a worker (may be repeated); by default, those of a "
        "script's own run, and every size for a function or a stored graph",
    )
    for option, what in (("--select", "report only"), ("--ignore", "do not report")):
        add(
            option,
            type=lambda codes: codes.split(","),
            action="extend",
            default=[],
            metavar="CODE",
            help=f"{what} this code, or those that start like batch- (may be repeated)",
        )
    add("--strict", action="store_true", help="exit with 2 if a script is skipped")
    add("--no-sandbox", action="store_true", help="run scripts with their side effects")
    add("--jobs", type=_positive, default=os.cpu_count(), metavar="N", help="targets at a time")
    add("--timeout", type=_positive, default=Target.timeout, help="seconds to reach a new step")
    add("--fix", action="store_true", help="make the edits with which an error is gone")
    add("--diff", action="store_true", help="print those edits, and change no file")
    add("--format", choices=list(FORMATS), default="text", help="default: text")
    add("--explain", metavar="CODE", help="describe a rule and exit")
    add("--verbose", action="store_true", help="show what the executed code prints, on stderr")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive whole number, not {text!r}")
    return int(text)


def _check(name: str, arguments: list[str], options: argparse.Namespace) -> CheckResult:
    try:
        kind, path, function = locate(name)
    except CannotCheck as error:
        return CheckResult(error=str(error))
    settings = settings_for(path)
    if settings.excludes(path):
        return CheckResult()
    if kind in ("script", "notebook") and not uses_tensorflow(path):
        return CheckResult(skipped="it imports no TensorFlow or Keras")
    ignore = settings.ignored(options.select, options.ignore)
    given = (arguments, options.loss, options.batch_size, ignore, options.timeout)
    target = Target(kind, path, function, *given, kind != "stored" and not options.no_sandbox)

    def check(edited: dict[str, str]) -> CheckResult:
        return check_in_child(replace(target, edited=edited), options.verbose)

    result = check({})
    if options.fix or options.diff:
        result = fixing.fixed(result, check)
    if not options.diff:
        fixing.write(result.edited)
    return result
