"""One model on one mesh: a step, and what feeds it."""
