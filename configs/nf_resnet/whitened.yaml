# An NF-ResNet with all of the parts for short runs, at about half the work of nf_resnet/small.
# It is less accurate than that one: see docs/classification.md.
seed_everything: 0
model:
  class_path: lightning_tricks.tasks.Classifier
  init_args:
    network:
      class_path: lightning_tricks.networks.NFResNet
      init_args:
        depth: [2, 1]
        widths: [96, 192]
        strides: [2, 2]
        branch: basic
        stem: whitened
        stem_width: 48
        downsample: max
        head_pool: max
        head_gain: 0.08
        # Three blocks need no help to start, and train faster with their branches open.
        alpha: 0.7
        skip_init: 1.0
        stochastic_depth: 0.0
    optimizer:
      class_path: lightning_tricks.optim.ConvMuon
      init_args: {lr: 0.08, momentum: 0.7, filter_norm: 1.0, weight_decay: 0.0, adamw_lr_factor: 0.1}
    scheduler:
      class_path: lightning_tricks.optim.WarmupDecay
      init_args: {warmup: 0.02, decay: linear}
    label_smoothing: 0.2
    flip_average: true
data:
  class_path: lightning_tricks.data.ImageData
  init_args:
    image_size: 32
    batch_size: 384
    val_fraction: auto
    shift: 0.1
    padding: reflect
    flip: alternate
trainer:
  max_steps: 2000
  max_epochs: 80
  check_val_every_n_epoch: 4
  callbacks+:
    - class_path: lightning_tricks.callbacks.SignalPropagationPlot
    - class_path: lightning_tricks.callbacks.HardSamples
