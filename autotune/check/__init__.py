"""What can be found before any device is used: a config that differs from the reference's, or holds a pitfall."""

from autotune.check.cautions import cautions, fixed_cards, start_problems
from autotune.check.comparison import Comparison, compare, cures, examine, recipe_of

__all__ = ["Comparison", "cautions", "compare", "cures", "examine", "fixed_cards", "recipe_of", "start_problems"]
