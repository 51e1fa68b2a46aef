"""Anchors against refs. `forward` and `backward` give the order in which the kernels run."""
