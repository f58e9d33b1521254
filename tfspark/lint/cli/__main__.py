"""``python -m tfspark.lint.cli``, for where the ``shape-lint`` script is not on the path."""

import sys

from tfspark.lint.cli.main import main

sys.exit(main())
