"""One run: its folder, starting, resuming, opening, predicting and exporting."""
