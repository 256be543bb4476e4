"""The arithmetic of nodes and cards, device detection, the nodes' health and the sync."""

import itertools
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.core.errors import BadInputError, BrokenSetupError
from autotune.core.recipe import Recipe
from autotune.core.spec import Request
from autotune.core.trial import Ending, Outcome, Plan, Purpose
from autotune.engines import devices, open_engine
from autotune.engines.devices import Node, capacity, choose_cards
from autotune.engines.ray import actor
from autotune.engines.ray.node_pool import ASIDE_SECONDS, NodeHealth


def server(cards, name="node"):
    return Node(name, {"NPU": len(cards)}, {"NPU": tuple(map(str, cards))})


@given(st.sets(st.integers(0, 15)), st.sampled_from([1, 2, 4, 8, 16]))
def test_cards_are_handed_out_ascending_and_aligned_until_the_capacity_is_reached(cards, count):
    request, free, trials = Request({"NPU": count}), set(map(str, cards)), 0
    while chosen := choose_cards(free, request):
        numbers = list(map(int, chosen))
        assert numbers == sorted(numbers) and len(numbers) == count and set(chosen) <= free
        assert len({number // max(4, count) for number in numbers}) == 1
        free -= set(chosen)
        trials += 1
    assert trials == server(cards).slots(request)
    groups = itertools.combinations(map(int, free), count)
    assert not any(len({number // max(4, count) for number in group}) == 1 for group in groups)


def test_four_cards_across_the_halves_are_refused_with_the_reason():
    with pytest.raises(BrokenSetupError, match=r"node: 4 NPU \(NPUs 2,3,4,5; two or four must lie within 0-3"):
        capacity([server([2, 3, 4, 5])], Request({"NPU": 4}))


@pytest.mark.parametrize(
    ("chip", "cards", "count", "trials"),
    [("910B3", [2, 3, 4, 5], 4, 1), ("910B", [2, 3, 4, 5], 4, 0), ("910B3", range(8), 3, 2), ("", range(8), 3, 2)],
)
def test_only_the_first_generation_has_groups_of_cards(chip, cards, count, trials):
    node, request = replace(server(cards), chip=chip), Request({"NPU": count})
    assert (node.slots(request), bool(choose_cards(node.cards["NPU"], request, chip))) == (trials, bool(trials))


def test_this_machines_chip_is_read_from_npu_smi(monkeypatch, tmp_path):
    (tmp_path / "davinci0").touch()
    (tmp_path / "npu-smi").write_text("#!/bin/sh\necho '| 0     910B3   | OK |'\n")
    (tmp_path / "npu-smi").chmod(0o755)
    monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert devices.this_machine().chip == "910B3"


def test_three_cards_of_the_first_generation_are_refused_with_the_reason():
    with pytest.raises(BrokenSetupError, match="910ProB work together only as 1, 2, 4 or 8"):
        capacity([replace(server(range(8)), chip="910ProB")], Request({"NPU": 3}))


@pytest.mark.parametrize(("sizes", "nodes", "trials"), [((8, 1), 2, 1), ((2, 2, 2), 2, 3), ((8, 8, 1), 3, 1)])
def test_a_trial_of_several_nodes_takes_each_node_once(sizes, nodes, trials):
    assert capacity([server(range(size)) for size in sizes], Request({"NPU": 1}, nodes)) == trials


@pytest.mark.parametrize(
    ("mask", "cards"),
    [(None, "0123"), ("3, 1", "31"), ("", ""), ("-1", ""), ("0,-1,2", "0"), ("1,7", "1"), ("2,2", "2")],
)
def test_cards_are_detected_through_a_mask(monkeypatch, tmp_path, mask, cards):
    smi = tmp_path / "nvidia-smi"
    smi.write_text("#!/bin/sh\nfor n in 0 1 2 3; do echo GPU $n: A100; echo '  MIG 1g.5gb'; done\n")
    smi.chmod(0o755)
    for name in ("davinci0", "davinci2", "davinci5", "davinci11", "davinci_manager"):
        (tmp_path / name).touch()
    monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    for variable in ("ASCEND_RT_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(variable, raising=False) if mask is None else monkeypatch.setenv(variable, mask)

    machine = devices.this_machine({"CPU": 3})

    assert machine.cards == {"NPU": tuple(cards), "GPU": tuple(cards)}
    assert (machine.resources["CPU"], machine.resources.get("NPU", 0)) == (3, len(cards))


@pytest.mark.parametrize(
    ("kind", "address", "resources", "message"),
    [
        ("local", None, {"NPU": 4}, "ASCEND_RT_VISIBLE_DEVICES=4,5 shows only 2"),
        ("ray", None, {"NPU": 1e12}, "whole number"),
        ("ray", None, {"CPU": 1.5}, "whole number"),
        ("local", "auto", None, "--engine local"),
        ("ray", "auto", {"NPU": 2}, "each node declares its own"),
        ("slurm", None, None, "ray or local"),
    ],
)
def test_options_that_cannot_hold(monkeypatch, kind, address, resources, message):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4,5")
    with pytest.raises(BadInputError, match=message):
        open_engine(kind, address=address, resources=resources)


def test_a_good_run_clears_a_nodes_record_and_one_set_aside_gets_one_more_chance():
    health, plan = NodeHealth(), Plan(Recipe({}), 1, Purpose.BASELINE, "")
    bad, good, cancelled = Ending.INFRASTRUCTURE, Ending.DIVERGED, Ending.CANCELLED

    aside = [health.add("a", plan, Outcome(ending), 0) for ending in (bad, bad, good, bad, bad, cancelled, bad)]

    assert aside == [False] * 6 + [True]
    assert (health.set_aside(ASIDE_SECONDS - 1), health.set_aside(ASIDE_SECONDS)) == ({"a"}, set())
    assert health.add("a", plan, Outcome(bad), ASIDE_SECONDS)


@given(st.lists(st.tuples(st.binary(max_size=40), st.booleans()), min_size=1))
def test_a_mirrored_log_equals_the_original(tmp_path_factory, writes):
    there, here = tmp_path_factory.mktemp("there"), tmp_path_factory.mktemp("here")
    copier = actor.FileSync(there)
    (there / "weights.ckpt").write_bytes(bytes(17))
    (there / "link.log").symlink_to(Path(__file__))
    with pytest.MonkeyPatch.context() as patch, (there / "train.log").open("ab", buffering=0) as log:
        patch.setattr(actor, "CHUNK_BYTES", 16)
        for data, look in writes:
            log.write(data)
            actor.write_chunks(here, copier.chunks() if look else [])
        while chunks := copier.chunks():
            actor.write_chunks(here, chunks)

    assert {path.name: path.read_bytes() for path in here.iterdir()} == {"train.log": b"".join(d for d, _ in writes)}
