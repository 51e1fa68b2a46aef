"""What every kernel uses: arguments, the device, formulas, and a few small kernels."""
