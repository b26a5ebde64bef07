"""Judges a program against the model, and finds the operator at fault."""
