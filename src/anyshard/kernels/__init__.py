"""The operations that a model is made of. A run chooses their implementations once, and hands them to the model."""
