"""The state: records, aggregates, findings and decisions that outlive a run."""
