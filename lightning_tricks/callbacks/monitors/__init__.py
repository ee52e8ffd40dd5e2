"""Callbacks that measure and draw, and leave training as it is."""
