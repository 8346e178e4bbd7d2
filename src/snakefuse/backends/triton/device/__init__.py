"""Triton device code. Start with conv.py."""
