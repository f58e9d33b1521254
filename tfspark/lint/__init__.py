"""The pre-flight shape checker. Importing it loads neither TensorFlow nor Spark."""

from tfspark.lint.api import check_shapes, preflight, runs_at
from tfspark.lint.findings import Finding

__all__ = ["Finding", "check_shapes", "preflight", "runs_at"]
