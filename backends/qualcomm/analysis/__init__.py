"""What a lowering did, whether it is right, and what it costs."""
