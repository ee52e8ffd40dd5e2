# Begin with a fixed layer that whitens 2x2 patches, and then halve the image (arXiv 2404.00498).
model:
  init_args:
    network:
      init_args:
        stem: whitened
