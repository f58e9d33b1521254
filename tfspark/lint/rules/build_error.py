"""TensorFlow itself refused the shapes while the script built its graph or fed it.

`shape-lint` reports TensorFlow's message at the line of the script that led to it. Nothing after
that line has been checked.

Bad:
    tf.matmul(x, tf.get_variable("w", [5, 3]))  # x [N, 4]

Good:
    tf.matmul(x, tf.get_variable("w", [x.shape[-1], 3]))
"""
