"""Prediction, evaluation and export. Scoring runs in ordinary Spark tasks."""
