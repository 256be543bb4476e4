"""Read and edit a training command, also inside a launch script, and tell whether it can start."""
