"""Optim methods, schedules, clipping, triggers and validation methods. None knows of Spark."""
