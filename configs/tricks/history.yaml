# Record the run, so that any EMA or SWA of it can be rebuilt afterwards. Training is unchanged.
trainer:
  callbacks+:
    - class_path: lightning_tricks.callbacks.AverageHistory
