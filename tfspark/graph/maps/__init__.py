"""Maps: functions of TensorFlow ops that are traced on the driver, and run on each record.

``stages`` holds the traced functions, ``replay`` copies their ops with draws that depend only on
the record, ``program`` builds the graph that loops over a batch, and ``runner`` runs it.
"""
