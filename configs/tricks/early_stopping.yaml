# Stop after three validations without a better accuracy.
# For: nf_resnet/digits
trainer:
  callbacks+:
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args: {monitor: val/accuracy, mode: max, patience: 3}
