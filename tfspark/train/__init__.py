"""The driver's side of training: TFOptimizer and what it reports and stores."""
