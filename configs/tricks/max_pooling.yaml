# Shrink the image by max pooling after a convolution, in place of its stride, and in the head.
model:
  init_args:
    network:
      init_args:
        downsample: max
        head_pool: max
