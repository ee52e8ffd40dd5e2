# The classes that `--model.*` and `--data.*` flags mean, where nothing else names one.
model: lightning_tricks.tasks.Classifier
data: lightning_tricks.data.ImageData
