"""The ``tfspark`` logger, and warnings that point at the caller's line."""

from __future__ import annotations

import logging
import sys
import traceback
import warnings

from tfspark.errors import TFSparkWarning
from tfspark.source import user_line


class _StderrUnlessConfigured(logging.Handler):
    """Shows our few notices by default, but not twice once the user has set logging up."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(f"tfspark: {record.getMessage()}", file=sys.stderr, flush=True)


logger = logging.getLogger("tfspark")
logger.addHandler(_StderrUnlessConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def warn(message: str) -> None:
    """Issue a ``TFSparkWarning`` at the line that called into tfspark."""
    frames = traceback.extract_stack()
    depth = next((n for n, frame in enumerate(reversed(frames), 1) if user_line([frame])), 2)
    warnings.warn(message, TFSparkWarning, stacklevel=depth)
