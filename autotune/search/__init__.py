"""History in, next move out.

Nothing here touches a file, a clock or a process, or knows of Optuna. No state is kept between calls,
so resuming a study is asking again.
"""

from autotune.search.cost import Spent, spent
from autotune.search.schedule import answered, leader, next_move
from autotune.search.summary import known, least_hours, outline, warnings

__all__ = ["Spent", "answered", "known", "leader", "least_hours", "next_move", "outline", "spent", "warnings"]
