# A BigGAN at 32 px for any --data.root, labelled or not, sized for ten minutes on two CPU cores.
seed_everything: 0
model:
  class_path: lightning_tricks.tasks.GAN
  init_args:
    generator:
      class_path: lightning_tricks.networks.BigGANGenerator
      init_args:
        resolution: 32
        width: 16
        multipliers: doubling
        split_noise: true
        embedding_size: 32
    discriminator:
      class_path: lightning_tricks.networks.BigGANDiscriminator
      init_args:
        width: 16
        multipliers: doubling
        final_size: 4
    # In so few steps, Muon learns the classes much better than the paper's Adam.
    generator_optimizer:
      class_path: lightning_tricks.optim.ConvMuon
      init_args: {lr: 0.01, momentum: 0.5, weight_decay: 0.0, adamw_lr_factor: 0.2}
    discriminator_optimizer:
      class_path: lightning_tricks.optim.ConvMuon
      init_args: {lr: 0.02, momentum: 0.5, weight_decay: 0.0, adamw_lr_factor: 0.2}
    scheduler:
      class_path: lightning_tricks.optim.WarmupDecay
      init_args: {warmup: 0.0, decay: linear}
    augment: [translation]
data:
  class_path: lightning_tricks.data.ImageData
  init_args:
    batch_size: 32
    val_fraction: auto
trainer:
  max_steps: 6000
  max_epochs: -1
  val_check_interval: 1000
  check_val_every_n_epoch: null
  callbacks+:
    - class_path: lightning_tricks.callbacks.SpectralMonitor
    # Listed last, so that --trainer.callbacks.strength 0 turns it off.
    - class_path: lightning_tricks.callbacks.OrthogonalRegularization
      init_args: {strength: 1.0e-4, part: generator}
