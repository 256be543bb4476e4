"""What went wrong in a log that the user already has, judged as a live trial would be. It starts no run."""

from autotune.diagnosis.analyze import diagnose
from autotune.diagnosis.result import Diagnosis

__all__ = ["Diagnosis", "diagnose"]
