"""From a model to a .pte, through the stock backend."""
