"""Retrieval and verification metrics on cosines. They are exact, and never hold the matrix."""

from fastloss.metrics.pairs import verification
from fastloss.metrics.ranking import Retrieval, retrieval
from fastloss.metrics.roc import Verification

__all__ = ["Retrieval", "Verification", "retrieval", "verification"]
