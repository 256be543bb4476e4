"""Before any device is used: where the port's config and the reference's differ in meaning, and traps in either.

It compares what stacks say that a job means, and knows no repo's keys.
"""

from autotune.preflight.comparison import Comparison, cautions, compare, examine

__all__ = ["Comparison", "cautions", "compare", "examine"]
