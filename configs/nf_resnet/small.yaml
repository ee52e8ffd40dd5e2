# An NF-ResNet for any --data.root, sized for ten minutes on two CPU cores.
# The image size is fixed and the steps are capped, so a larger dataset takes no longer.
seed_everything: 0
model:
  class_path: lightning_tricks.tasks.Classifier
  init_args:
    network:
      class_path: lightning_tricks.networks.NFResNet
      init_args:
        depth: [1, 1, 1]
        widths: [48, 128, 256]
        branch: basic
        stem: patch
        stem_width: 48
        downsample: average
        # Three blocks need no help to start, and train faster with their branches open.
        alpha: 0.7
        skip_init: 1.0
        stochastic_depth: 0.0
    optimizer:
      class_path: lightning_tricks.optim.ConvMuon
      init_args: {lr: 0.07, weight_decay: 0.04, adamw_lr_factor: 0.04}
    scheduler:
      class_path: lightning_tricks.optim.WarmupDecay
      init_args: {warmup: 0.02, decay: linear}
    label_smoothing: 0.15
    flip_average: true
data:
  class_path: lightning_tricks.data.ImageData
  init_args:
    image_size: 32
    batch_size: 256
    val_fraction: auto
    shift: 0.125
    padding: reflect
    flip: true
trainer:
  max_steps: 4750
  max_epochs: 80
  callbacks+:
    - class_path: lightning_tricks.callbacks.SignalPropagationPlot
