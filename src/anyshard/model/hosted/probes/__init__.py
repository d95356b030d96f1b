"""What is found out about a class by running it on made-up weights."""
