"""Turns a shape error that TensorFlow or Keras raised into a finding."""

import contextlib
import re
import traceback
from collections.abc import Iterator
from itertools import pairwise

from tfspark.errors import ShapeError
from tfspark.lint.findings import Finding, finding_at
from tfspark.tracebacks import SourceLine, first_sentence, user_line

CODE = "build-error"
_BUILDERS = ("keras", "tensorflow", "tf_keras", "tf_slim")
_ABOUT_SHAPES = re.compile(
    r"shape|dimension|\brank\b|\bndim\b|\baxis\b|broadcast"
    r"|cardinality|size-incompatible|valid range|is not in \[",
    re.IGNORECASE,
)


def as_finding(error: Exception, help: str, where: SourceLine | None = None) -> Finding | None:
    """Returns the finding for a shape error, by default at the user's line in its traceback."""
    where = where or raised_at(error)
    if where is None or not _is_shape_error(error):
        return None
    message = "TensorFlow refused these shapes"
    return finding_at(where, CODE, "error", message, help, _quoted(error, gist(str(error))))


@contextlib.contextmanager
def shape_errors() -> Iterator[None]:
    """Raises a shape error of a model that is traced on a dataset as a ``ShapeError``."""
    try:
        yield
    except Exception as error:
        if not (finding := as_finding(error, "make the dataset's shapes and the model's agree")):
            raise
        raise ShapeError([finding]) from None


def raised_at(error: BaseException) -> SourceLine | None:
    """Returns the user's line that led to an error, also inside code that AutoGraph converted."""
    frames = [*traceback.extract_stack(), *traceback.extract_tb(error.__traceback__)]
    converted = re.findall(r'^ *File "(.+)", line (\d+), in ', str(error), re.MULTILINE)
    if str(error).lstrip().startswith("in user code:"):
        frames += [traceback.FrameSummary(path, int(line), "") for path, line in converted]
    return user_line(frames)


def gist(message: str) -> str:
    """Returns the line of the original error, without what AutoGraph and Keras put before it."""
    lines = [line.strip() for line in re.sub(r"\x1b\[\d*m", "", message).splitlines()]
    lines = [line for line in lines if line] or [""]
    if lines[0] == "Graph execution error:":  # the kernel's message follows the op's traceback
        return next((a for a, b in pairwise(lines) if b.startswith("[[")), lines[-1])
    if lines[0] == "in user code:":
        lines = [line for line in lines if re.match(r"\w+Error: ", line)] or lines
    return next((line for line in lines if not line.startswith("Exception encountered")), lines[0])


def _quoted(error: Exception, said: str) -> tuple[str, ...]:
    shapes = re.search(r"with input shapes: (.*?)(\.$| and with)", said)
    lines = [f"{type(error).__name__}: {first_sentence(said)}"]
    return (*lines, f"input shapes: {shapes[1]}") if shapes else tuple(lines)


def _is_shape_error(error: Exception) -> bool:
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    from_builder = any(name.partition(".")[0] in _BUILDERS for name in modules)
    kind = isinstance(error, ValueError) or type(error).__name__ == "InvalidArgumentError"
    return kind and from_builder and bool(_ABOUT_SHAPES.search(gist(str(error))))
