"""The process that trains: the step loop and the all-reduce. It runs without Spark."""
