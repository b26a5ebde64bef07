"""The first stage: from the caller's model and inputs to a functional program of our own."""
