"""Running the tasks of lm-evaluation-harness on a generator. Only `adapter` and `tasks` need that package."""
