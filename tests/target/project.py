"""A small repo with a target file, written as a user would write it."""

from autotune.core.layout import TrialFolder
from autotune.core.trial import Plan, Purpose
from autotune.target import load_target, render_trial

CONFIG = """\
amp_level: O2   # fast
fp32_ops: [Norm]
optimizer:
  lr: 1e-3
scale: {type: fixed, value: 1024}
seed: 42
save_to: checkpoints
"""

TARGET = """\
reference:
  metric: acc
  mode: max
  value: 80
  tolerance: 0.5
trial:
  command: python train.py --config {config}
  config: config.yaml
  log: {step: 'step (\\d+)', loss: 'loss (\\S+)', metric: 'acc (\\S+)'}
  knobs:
    amp_level: {key: amp_level}
    lr: {key: optimizer.lr}
    seed: {key: seed}
search:
  amp_level: {choices: [O0, O2]}
  lr: {low: 1e-5, high: 1e-2, log: true}
"""

MINDCV = "model: resnet50\namp_level: O2\nloss_scale_type: fixed\nloss_scale: 65536.0\nlr: 0.05\nckpt_save_dir: ckpt\n"


def write(folder, edits=None, *, top="", trial="", knobs="", search="", config=CONFIG):
    """`edits` replaces text of the target; the other texts are added to the section that they name."""
    text = TARGET
    for heading, lines, indent in (("trial:\n", trial, 2), ("  knobs:\n", knobs, 4), ("search:\n", search, 2)):
        text = text.replace(heading, heading + "".join(f"{' ' * indent}{line}\n" for line in lines.splitlines()))
    for old, new in (edits or {}).items():
        assert old in text
        text = text.replace(old, new)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_bytes(config.encode())
    (folder / "target.yaml").write_bytes((text + top).encode())
    return folder / "target.yaml"


def load(folder, edits=None, **additions):
    return load_target(write(folder, edits, **additions))


def on_mindcv(folder, *, knobs="", top="", command="python train.py --config {config}"):
    path = write(folder, config=MINDCV)
    trial = f"trial:\n  command: {command}\n  config: config.yaml\n  stack: mindcv\n  knobs: {{{knobs}}}\n"
    path.write_text(TARGET[: TARGET.index("trial:")] + trial + top)
    return load_target(path)


def render(target, changes=None, **options):
    return spec_of(target, changes, **options).launch


def spec_of(target, changes=None, *, seed=None, folder="7", **plan):
    plan = Plan(target.start | (changes or {}), seed, Purpose.REMEDY, "a test", **plan)
    return render_trial(target, 7, plan, TrialFolder(target.path.parent / folder))


def log_of(losses, accuracy=None):
    lines = [f"step {10 * (n + 1)} loss {loss}\n" for n, loss in enumerate(losses)]
    return "".join(lines) + (f"acc {accuracy}\n" if accuracy is not None else "")
