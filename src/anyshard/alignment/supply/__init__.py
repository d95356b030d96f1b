"""Which weights draw a step's trajectories, when, and on which ranks. `schedule.py` is the place to start."""
