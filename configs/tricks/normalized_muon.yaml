# Muon, with each layer's filters held at a fixed norm, as in airbench.
model:
  init_args:
    optimizer:
      class_path: lightning_tricks.optim.ConvMuon
      init_args: {lr: 0.12, momentum: 0.7, weight_decay: 0.0, adamw_lr_factor: 0.04, filter_norm: 1.0}
