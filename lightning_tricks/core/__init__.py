"""Facts about any module or device: names, generators, ranks, shards and precision."""
