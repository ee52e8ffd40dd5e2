# A gated ResNet-20 on scikit-learn's 8x8 digits. Offline, and done within a minute.
seed_everything: 0
model:
  class_path: lightning_tricks.tasks.AdaNetClassifier
  init_args:
    network:
      class_path: lightning_tricks.networks.AdaNet
      init_args: {depth: 20}
    target_rate: 0.6
    rate_weight: 4.0
    # Only with --model.network.backbone.
    pretrained_lr_factor: 0.1
    optimizer:
      class_path: torch.optim.AdamW
      init_args: {lr: 0.01, weight_decay: 0.05}
    scheduler: lightning_tricks.optim.WarmupDecay
    label_smoothing: 0.05
data:
  class_path: lightning_tricks.data.ImageData
  init_args:
    root: digits
    batch_size: 64
    val_fraction: 0.2
trainer:
  max_epochs: 25
