"""A trained classifier or detector in use, from whichever file holds it."""
