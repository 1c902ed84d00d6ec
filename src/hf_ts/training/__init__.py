"""Subclasses of `transformers.Trainer`, with their arguments, callbacks and data loading."""
