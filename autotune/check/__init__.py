"""What can be found before any device is used: a config that differs from the reference's, or holds a pitfall."""

from autotune.check.mismatches import compare, cures, examine, recipe_of
from autotune.check.pitfalls import cautions, fixed_cards, start_problems

__all__ = ["cautions", "compare", "cures", "examine", "fixed_cards", "recipe_of", "start_problems"]
