import numpy as np

from benchmarks import stops
from benchmarks.replay.recording import recordings
from benchmarks.replay.scenarios import sound_port


def test_winners_are_kept_and_most_of_the_losers_steps_are_saved():
    samples = [stops.draw(sound_port(recording, 0), 50) for recording in recordings()]
    stopped, saved = np.mean([stops.measure(sample, stops.Setting()) for sample in samples], 0)
    assert stopped <= 0.02
    assert saved >= 0.6
