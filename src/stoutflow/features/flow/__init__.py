"""Per-flow features for trained models. Their windows are aligned to the clock."""
