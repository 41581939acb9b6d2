"""From records to facts: health, replay, summary, gradients and comparison."""
