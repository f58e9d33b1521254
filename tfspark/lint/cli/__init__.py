"""The ``shape-lint`` command."""
