"""Where rewards come from: functions, models and the environment."""
