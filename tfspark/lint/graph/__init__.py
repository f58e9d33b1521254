"""Reads a live or stored TensorFlow graph into plain nodes, without changing it."""
