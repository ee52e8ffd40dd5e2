"""Runs the trainings of a study: of a function, a script or a config, here or elsewhere."""
