"""Find the smallest change to a training config that recovers a reference run's accuracy."""

__version__ = "0.1.0"
