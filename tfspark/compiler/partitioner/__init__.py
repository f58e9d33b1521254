"""Partitions a graph that was written for one machine along the batch axis.

``symbolic`` runs the graph on shapes. ``rules`` chooses a plan for each op, and ``planning`` goes
over the graph until the plans fit together. ``edits`` turns each plan into conversions, which
``rewriting`` inserts. An op without a rule gets its inputs gathered, which is always right.
"""
