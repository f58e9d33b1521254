"""The user's model as data: a step graph, and the weights that travel beside it."""
