"""History in, next move out.

Nothing here touches a file, a clock or a process, or knows of Optuna. No state is kept between calls,
so resuming a study is asking again.
"""

from autotune.search.briefing import known, outline, warnings
from autotune.search.cost import Spent, spent
from autotune.search.moves import answered, leader, next_move

__all__ = ["Spent", "answered", "known", "leader", "next_move", "outline", "spent", "warnings"]
