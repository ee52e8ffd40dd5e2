# From the third epoch on, show the hardest 30% of the images four times as often as the rest.
trainer:
  callbacks+:
    - class_path: lightning_tricks.callbacks.HardSamples
