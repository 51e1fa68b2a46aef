"""What fastloss is measured against."""
