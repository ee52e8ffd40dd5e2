"""Averages and ensembles of the weights that a run passes through."""
