"""The autograd Functions. They choose precision and back end, and hold no arithmetic of their own."""
