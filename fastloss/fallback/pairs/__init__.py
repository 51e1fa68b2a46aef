"""Anchors against refs."""
