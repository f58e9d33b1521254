- id: shape-lint
  name: shape-lint
  description: Runs each training script up to its first optimize() and checks its loss graph.
  entry: shape-lint
  # The scripts are executed, so they need the project's own environment, with tfspark in it.
  language: system
  files: (^|/)train[^/]*\.(py|ipynb)$
  require_serial: true
