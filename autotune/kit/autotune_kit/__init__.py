"""Gives a training script the values of its trial, and tells the search how the training goes.

This is the only code of autotune that runs inside a trainer, so it works on Python 3.7 and knows nothing of the
rest. It needs the standard library alone; `autotune_kit.mindspore` and `autotune_kit.torch` add their framework
and NumPy. Modules whose names begin with an underscore are internal.
"""

from autotune_kit._apply.knobs import RecipeError
from autotune_kit._events import report
from autotune_kit._settings import get

__all__ = ["RecipeError", "get", "report"]
