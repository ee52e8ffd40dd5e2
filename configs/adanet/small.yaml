# A gated ResNet-20 for any --data.root, sized to stay under ten minutes on two CPU cores.
# The image size is fixed and the steps are capped, so a larger dataset takes no longer.
seed_everything: 0
model:
  class_path: lightning_tricks.tasks.AdaNetClassifier
  init_args:
    network:
      class_path: lightning_tricks.networks.AdaNet
      init_args: {depth: 20, width: 2.0, stem: patch}
    target_rate: 0.65
    rate_weight: 4.0
    gate_lr_factor: 0.5
    # Only with --model.network.backbone.
    pretrained_lr_factor: 0.1
    optimizer:
      class_path: lightning_tricks.optim.ConvMuon
      init_args: {lr: 0.06, weight_decay: 0.03, adamw_lr_factor: 0.2}
    scheduler:
      class_path: lightning_tricks.optim.WarmupDecay
      init_args: {warmup: 0.02, decay: linear}
    label_smoothing: 0.1
data:
  class_path: lightning_tricks.data.ImageData
  init_args:
    image_size: 32
    batch_size: 256
    val_fraction: auto
    shift: 0.07
    flip: true
trainer:
  max_steps: 2400
  max_epochs: 100
