"""Features of conversations and channels, which the signals read."""
