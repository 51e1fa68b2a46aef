"""What the back ends and everything above them share: plans, outputs and checks. It computes no loss."""
