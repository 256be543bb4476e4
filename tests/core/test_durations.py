import pytest

from autotune.core.durations import show_duration


@pytest.mark.parametrize(
    ("seconds", "wall", "devices"),
    [
        (1.2, "1 second", "1 device-second"),
        (90, "1.5 minutes", "1.5 device-minutes"),
        (30 * 3600, "30.0 hours", "30.0 device-hours"),
        (1200 * 3600, "50.0 days", "1,200.0 device-hours"),
    ],
)
def test_a_duration_is_written_in_the_largest_unit_that_suits_it(seconds, wall, devices):
    assert (show_duration(seconds), show_duration(seconds, of_devices=True)) == (wall, devices)
