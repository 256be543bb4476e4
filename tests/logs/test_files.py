import json
import math

import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary import Writer
from tensorboard.summary.writer.record_writer import RecordWriter

from autotune.core.curve import Curve
from autotune.core.errors import BadInputError
from autotune.core.events import LogPatterns
from autotune.logs.files import read_curve, survey
from tests.logs.corpus import CAPTURED, SAMPLES

CURVE = Curve(loss=((1000, 2.5), (2000, 1.5)), metric=((2000, 0.75),))


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize(
    "text",
    [
        "step,loss,acc\n1000,2.5,\n2000,1.5,0.75\n",
        "step,loss,acc\ncount,nats,share\n1000,２．５,\n2000,1.5,0.75\n",
        "\ufeffStep;Loss;acc\r\n1.000;2,5;\r\n2.000;1,5;0,75\r\n",
        "参考运行, GPU\n\nstep\tloss\tacc\n1000\t2.5\tN/A\n\n2000\t1.5\t0.75\nmean\t2\t\n",
        'step, "run 7 - train/loss", acc, note\n"2,000", 1.5, 0.75, fine\n"1,000", 2.5, , "a, b"',
        "epoch,global_step,lr,train_loss,acc\n0,1000,0.1,2.5,\nepoch,global_step,lr,train_loss,acc\n1,2e3,0.1,1.5,0.75\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    assert read_curve(saved(tmp_path, "my run.csv", text), metric="acc") == CURVE


def test_named_columns(tmp_path):
    path = saved(tmp_path, "a.csv", "n,a,b\n1000,2.5,\n2000,1.5,0.75\n")
    assert read_curve(path, metric="acc", columns={"step": "n", "loss": "a", "metric": "b"}) == CURVE
    with pytest.raises(BadInputError, match=r"no 'c' for reference\.columns\.loss\. It has 'a', 'b'"):
        read_curve(path, metric="acc", columns={"step": "n", "loss": "c"})
    with pytest.raises(BadInputError, match=r"reference\.columns: \{loss"):
        read_curve(path, metric="acc")


def test_another_stacks_name_for_the_metric(tmp_path):
    path = saved(tmp_path, "summary.csv", "epoch,train_loss,eval_loss,eval_top1,lr\n0,6.5,5.9,3.1,0.1\n")
    assert read_curve(path, metric="Top_1_Accuracy").metric == ((1, 3.1),)
    assert list(survey(path).metrics) == ["eval_loss", "eval_top1"]
    assert read_curve(SAMPLES / "timm_healthy.log", metric="Top_1_Accuracy").metric[-1] == (3753, 19.918)


def test_trainer_state(tmp_path):
    history = [
        {"step": 1000, "loss": 2.5, "epoch": 1},
        {"step": 2000, "loss": 1.5, "learning_rate": 0.1},
        {"step": 2000, "eval_accuracy": 0.75, "eval_runtime": 4},
        {"step": 2000, "train_loss": 2.0, "train_runtime": 9},
    ]
    saved(tmp_path, "trainer_state.json", "\ufeff" + json.dumps({"max_steps": 2000, "log_history": history}))
    found = survey(tmp_path)
    assert found.curve == Curve(CURVE.loss, CURVE.metric, steps=2000)
    assert list(found.metrics) == ["eval_accuracy"]


def test_tensorboard_tensors(tmp_path):
    writer = Writer(str(tmp_path / "run"))
    for tag, step, value in (("train/loss", 1000, 2.5), ("train/loss", 2000, 1.5), ("eval/accuracy", 2000, 0.75)):
        writer.add_scalar(tag, value, step)
    writer.close()
    curve = read_curve(tmp_path, metric="eval_accuracy")
    assert (curve.loss, curve.metric) == (CURVE.loss, CURVE.metric)


def test_tensorboard_simple_values_from_a_writer_that_resumed_and_was_killed(tmp_path):
    path = tmp_path / "events.out.tfevents.1"
    with path.open("wb") as file:
        for step, value in ((1000, 2.5), (2000, math.nan), (3000, 9), (2000, 1.5), (3000, 1)):
            event = Event(step=step, summary={"value": [{"tag": "cost", "simple_value": value}]})
            RecordWriter(file).write(event.SerializeToString())
        file.truncate(file.tell() - 9)
    assert read_curve(path, metric=None, columns={"loss": "cost"}).loss == CURVE.loss


def test_kit_events(tmp_path):
    lines = '{"step": 1000, "loss": 2.5}\n{"step": 2000, "loss": 1.5}\n{"metric": 0.75}\n{"step": 30'
    assert read_curve(saved(tmp_path, "events.jsonl", lines), metric="acc") == CURVE


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "list.json"])
def test_another_trainers_json(tmp_path, name):
    records = [{"iter": 1000, "loss": 2.5}, {"iter": 2000, "loss": 1.5}, {"iter": 2000, "val_acc": 0.75}]
    text = json.dumps(records, indent=1) if "list" in name else "\n".join(map(json.dumps, records))
    assert read_curve(saved(tmp_path, name, text), metric="acc") == CURVE


def test_the_parts_of_a_loss_are_added_up_and_a_batchs_score_is_left_out(tmp_path):
    text = "step,box_loss,cls_loss,acc,val_acc,best_val_acc\n1000,2,0.5,0.9,,\n2000,1,0.5,0.9,0.75,0.8\n"
    found = survey(saved(tmp_path, "a.csv", text))
    assert (found.curve, list(found.metrics)) == (CURVE, ["val_acc"])
    assert "Took `box_loss + cls_loss` as the loss" in found.notes[0]


def test_a_reference_that_the_trials_patterns_miss_is_read_in_its_own_format():
    path, patterns = CAPTURED / "reference.log", LogPatterns(step=r"it=(\d+)", loss=r"L=(\S+)", metric=r"A=(\S+)")
    curve = read_curve(path, metric="Top_1_Accuracy", patterns=patterns)
    assert curve == read_curve(path, metric="Top_1_Accuracy")
    assert (curve.metric[-1], curve.steps) == ((60, 62.1094), 60)


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.log", "\n", "is empty"),
        ("a.log", bytes(range(256)) * 9, "is a binary file"),
        ("a.log", "it=1 L=0.5\n", r"(?s)it=1 L=0\.5.*loss: 'L=\(\\S\+\)'"),
        ("a.csv", "", "needs a row of column names"),
        ("a.csv", "step,loss\n1,2\n2,oops\n3,1\n", "line 3: 'oops' under 'loss' is not a number"),
        ("a.csv", "step,loss\n1,2,5\n", "line 2: has more cells"),
        ("a.json", "{", "not valid JSON"),
        ("a.json", "[]", r"not a trainer_state\.json"),
        ("a.jsonl", "{}\n", "has no line such as"),
        ("events.out.tfevents.1", "not that at all, but some text", "no TensorBoard scalars"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, name, content, complaint):
    with pytest.raises(BadInputError, match=complaint) as raised:
        read_curve(saved(tmp_path, name, content), metric=None)
    assert name in str(raised.value)
    with pytest.raises(BadInputError, match="No such file"):
        read_curve(tmp_path / "gone" / name, metric=None)


def test_a_json_object_of_lists_is_a_table_also_on_one_line(tmp_path):
    (path := tmp_path / "history.json").write_text('{"loss": [2.0, 1.5, 1.2], "val_acc": [0.5, 0.6, 0.7]}')
    curve = read_curve(path, metric="val_acc")
    assert (curve.loss, curve.metric[-1]) == (((1, 2.0), (2, 1.5), (3, 1.2)), (3, 0.7))
