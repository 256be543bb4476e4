"""What went wrong in a log that the user already has, judged as a live trial would be. It starts no run."""

from autotune.diagnosis.examine import diagnose
from autotune.diagnosis.record import Diagnosis

__all__ = ["Diagnosis", "diagnose"]
