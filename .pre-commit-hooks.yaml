- id: shape-lint
  name: shape-lint
  description: Runs each training script in a sandbox, without its training, and checks its shapes.
  entry: shape-lint
  # The scripts are executed, so they need the project's own environment, with tfspark in it.
  language: system
  files: (^|/)train[^/]*\.(py|ipynb)$
  require_serial: true  # the command itself checks files in parallel
  verbose: true  # a skipped script passes, and its reason is still shown
