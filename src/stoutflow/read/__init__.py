"""From logs of any format to typed records and events."""
