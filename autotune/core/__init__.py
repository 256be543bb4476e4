"""Plain values that every layer shares. Nothing here knows of Optuna, Ray or a training repo."""
