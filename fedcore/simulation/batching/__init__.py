"""Many clients in one step. Each takes the batches and steps of the plain loop, so the two agree within rounding."""
