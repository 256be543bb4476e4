"""Joining an existing cluster, with Ray's failures put in words that say what to do."""

from __future__ import annotations

import threading
from collections.abc import Callable

import ray
from ray.exceptions import AuthenticationError

from autotune.core.errors import BrokenSetupError

_JOIN_SECONDS = 60


def join(address: str, give_up: Callable[[str], object]) -> None:
    """`give_up` is called from another thread if Ray neither joins nor fails."""
    advice = (
        "Give the head's own port (6379 by default), and run autotune on one of the cluster's nodes, "
        "with the same Ray and Python and the cluster's token."
    )
    timer = threading.Timer(_JOIN_SECONDS, give_up, [f"Could not join {address} in {_JOIN_SECONDS} s. {advice}"])
    timer.start()
    try:
        ray.init(address, log_to_driver=False)
    except AuthenticationError:
        raise BrokenSetupError(
            f"The Ray cluster at {address} needs its token, and this machine has none or another one. "
            "Copy ~/.ray/auth_token from the head, or name the file in RAY_AUTH_TOKEN_PATH."
        ) from None
    except Exception as error:
        raise BrokenSetupError(f"Could not join {address}: {error}\n{advice}") from None
    finally:
        timer.cancel()
