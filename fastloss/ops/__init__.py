"""The autograd Functions and their operators. They choose precision and back end, and leave it the arithmetic."""
