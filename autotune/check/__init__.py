"""Before any device is used: where the port's config and the reference's differ in meaning, and pitfalls in either.

It compares what stacks say that a job means, and knows no repo's keys.
"""

from autotune.check.configs import Comparison, compare, examine
from autotune.check.launch import cautions
from autotune.check.startup import start_problems

__all__ = ["Comparison", "cautions", "compare", "examine", "start_problems"]
