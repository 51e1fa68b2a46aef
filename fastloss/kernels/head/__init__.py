"""Embeddings against class weights. `forward` and `backward` give the order in which the kernels run."""
