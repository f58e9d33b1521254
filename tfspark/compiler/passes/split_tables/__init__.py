"""Splits large tables by rows over the workers, with their optimizer state."""
