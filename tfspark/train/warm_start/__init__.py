"""Starts new training from an earlier model, whose vocabularies and tables may differ."""
