"""The ways in which a collective moves its bytes."""
