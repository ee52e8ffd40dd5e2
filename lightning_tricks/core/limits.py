"""Bounds that both a fit and the reader of its result keep to."""

TEMPERATURES = 0.01, 100.0
