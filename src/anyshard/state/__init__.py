"""What a rank holds of the weights, and the traffic that keeps their copies equal."""
