"""The passes from a ``Program`` for one process to one for every worker. All run on the driver.

Once for each model: ``find_elementwise_updates``, and ``partition`` or, if the graph has its rows
built in, ``run_in_parts``. Then ``lower`` runs the rest for each launch.
"""
