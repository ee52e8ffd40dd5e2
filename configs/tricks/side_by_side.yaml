# Log each validation score of the raw weights and of every average. Add an averager too.
trainer:
  callbacks+:
    - class_path: lightning_tricks.callbacks.SideBySide
