"""From hourly aggregates to findings."""
