"""One module for each stage. A stage reads the state and proposes trials; `schedule` decides which of them run."""
