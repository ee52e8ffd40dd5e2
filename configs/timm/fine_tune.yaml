# Fine-tune a pretrained timm model on --data.root, from a linear probe. It downloads the weights.
# Choose others with --model.network.model_name: they set the image size and the normalisation.
# The number of images sets the epochs. Add --data.flip true if a mirror image keeps its class.
seed_everything: 0
model:
  class_path: lightning_tricks.tasks.Classifier
  init_args:
    network:
      class_path: timm.create_model
      init_args: {model_name: resnet18.a1_in1k, pretrained: true}
    optimizer:
      class_path: torch.optim.AdamW
      init_args: {lr: 0.001, weight_decay: 0.01}
    scheduler:
      class_path: lightning_tricks.optim.WarmupDecay
      init_args: {warmup: 0.1}
data:
  class_path: lightning_tricks.data.ImageData
  init_args:
    root: ???
    batch_size: 32
    val_fraction: auto
    crop: auto
trainer:
  callbacks+:
    - class_path: lightning_tricks.callbacks.LinearProbeFineTuning
