"""Before any device is used: where the port's config and the reference's differ in meaning, and pitfalls in either.

It compares what stacks say that a job means, and knows no repo's keys.
"""

from autotune.preflight.comparison import Comparison, compare, examine
from autotune.preflight.launch import cautions
from autotune.preflight.startup import start_problems

__all__ = ["Comparison", "cautions", "compare", "examine", "start_problems"]
