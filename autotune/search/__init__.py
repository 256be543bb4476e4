"""History in, next move out.

Nothing here touches a file, a clock or a process, or knows of Optuna. No state is kept between calls,
so resuming a study is asking again.
"""

from autotune.search.cost import Spent, spent
from autotune.search.moves import answered, known, leader, next_move, outline, warnings

__all__ = ["Spent", "answered", "known", "leader", "next_move", "outline", "spent", "warnings"]
