# Start each convolution by passing its input on (arXiv 2404.00498).
trainer:
  callbacks+:
    - class_path: lightning_tricks.callbacks.Initialization
      init_args: {method: identity}
