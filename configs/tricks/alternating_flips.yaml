# Mirror each image in every second epoch, and not by chance (arXiv 2404.00498).
data:
  init_args:
    flip: alternate
