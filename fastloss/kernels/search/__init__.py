"""Search and evaluation: the product loop, with epilogues that store only the few scores that matter."""
