"""The search for precisions, tuning and repair. Each maps a plan to a better one by asking the Evaluator."""
