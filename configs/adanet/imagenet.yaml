# The authors' gated ResNet-50 for ImageNet (arXiv 1711.11503). Not run in full here.
# The rate suits 256 images a step. They give no value for the gates' lower rate.
seed_everything: 0
model:
  class_path: lightning_tricks.tasks.AdaNetClassifier
  init_args:
    network:
      class_path: lightning_tricks.networks.AdaNet
      init_args: {depth: 50}
    # The paper moves the entries at 0.6 between 0.4 and 0.7.
    target_rate: [1, 1, 0.8, 1, 0.6, 0.6, 0.6, 1, 0.6, 0.6, 0.6, 0.6, 0.6, 1, 0.7, 1]
    rate_weight: 1.0
    # Only with --model.network.backbone.
    pretrained_lr_factor: 0.1
    optimizer:
      class_path: torch.optim.SGD
      init_args: {lr: 0.1, momentum: 0.9, weight_decay: 1.0e-4}
    scheduler:
      class_path: torch.optim.lr_scheduler.StepLR
      init_args: {step_size: 30, gamma: 0.1}
data:
  class_path: lightning_tricks.data.ImageData
  init_args:
    root: imagenet
    batch_size: 256
    image_size: original
    flip: true
    train_transforms:
      - class_path: torchvision.transforms.v2.RandomResizedCrop
        init_args: {size: 224}
    eval_transforms:
      - class_path: torchvision.transforms.v2.Resize
        init_args: {size: 256}
      - class_path: torchvision.transforms.v2.CenterCrop
        init_args: {size: 224}
trainer:
  max_epochs: 100
