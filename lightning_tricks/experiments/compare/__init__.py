"""Did averaging or ensembling help? Scores everything that runs recorded, on the same samples."""
