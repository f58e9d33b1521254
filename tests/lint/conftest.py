import tfspark  # noqa: F401  (it mends tf-slim, which the cases import)
