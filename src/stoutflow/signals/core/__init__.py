"""Base classes and helpers of the signals."""
