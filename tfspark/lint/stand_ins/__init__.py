"""Carries a script past the downloads, files and modules that it lacks, as far as its models."""
