"""What answers the model between its replies."""
