# YOLOv3-tiny for any --data.root, sized for under ten minutes on two CPU cores.
# It downloads a ResNet-18 for its backbone, unless you add --model.weights yolov3-tiny.weights.
seed_everything: 0
model:
  class_path: lightning_tricks.tasks.Detector
  init_args:
    network:
      class_path: lightning_tricks.networks.YOLOv3
      init_args: {variant: tiny, backbone: auto, reach: 2.0}
    optimizer:
      class_path: torch.optim.AdamW
      init_args: {lr: 0.002, weight_decay: 0.05}
    scheduler: lightning_tricks.optim.WarmupDecay
    backbone_lr_factor: auto
    fit_anchors: true
    assigner:
      class_path: lightning_tricks.losses.NearbyAnchors
      init_args: {threshold: 0.5}
    objectness_loss: lightning_tricks.losses.OverlapObjectness
    box_loss:
      class_path: lightning_tricks.losses.CompleteIoULoss
      init_args: {weight: 6.0}
    nms_threshold: 0.6
    box_voting: 0.6
data:
  class_path: lightning_tricks.data.DetectionData
  init_args:
    image_size: auto
    val_fraction: auto
    batch_size: 4
    augmentation: {scale: 1.2, mosaic: 0.3}
trainer:
  max_steps: 1200
  max_epochs: -1
  val_check_interval: 300
  check_val_every_n_epoch: null
  callbacks+:
    - class_path: lightning_tricks.callbacks.EMA
      init_args: {decay: 0.998}
