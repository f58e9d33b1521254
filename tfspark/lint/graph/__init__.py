"""Reads what a checked script builds into plain nodes: tapes, dataset iterators and gradients."""
