"""After a change that is meant to alter the search, run `python -m benchmarks.golden --write`."""

from benchmarks.golden import digest, stored, studies


def test_the_search_chooses_the_stored_trials():
    every, expected = studies(), stored()
    assert list(every) == list(expected)
    part = list(every)[::3]  # An odd stride meets both numbers of workers.
    assert {name: digest(every[name]()) for name in part} == {name: expected[name] for name in part}
