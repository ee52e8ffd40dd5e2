# The authors' gated ResNet-110 for CIFAR-10 (arXiv 1711.11503). Not run in full here.
# --model.network.width 2 makes it wide. They give no value for the gates' lower rate.
seed_everything: 0
model:
  class_path: lightning_tricks.tasks.AdaNetClassifier
  init_args:
    network:
      class_path: lightning_tricks.networks.AdaNet
      init_args: {depth: 110}
    target_rate: 0.6
    rate_weight: 2.0
    # Only with --model.network.backbone.
    pretrained_lr_factor: 0.1
    optimizer:
      class_path: torch.optim.SGD
      init_args: {lr: 0.1, momentum: 0.9, weight_decay: 5.0e-4}
    scheduler:
      class_path: torch.optim.lr_scheduler.MultiStepLR
      init_args: {milestones: [150, 250], gamma: 0.1}
data:
  class_path: lightning_tricks.data.ImageData
  init_args:
    root: cifar10
    batch_size: 256
    shift: 0.125
    flip: true
trainer:
  max_epochs: 350
