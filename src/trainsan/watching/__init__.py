"""One run's state: its steps, its history, its policy and its flight record."""
