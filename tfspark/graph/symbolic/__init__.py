"""Follows shapes and small constants through a graph at one batch size, without running it."""
