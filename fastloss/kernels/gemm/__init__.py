"""Matrix products. All go through `loop.product`; a kernel is that loop and an epilogue."""
