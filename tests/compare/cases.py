"""What `test_findings` runs, in a process of its own, as the adapters change both frameworks' settings."""

from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import mindspore as ms
import torch
from autotune_kit._compare import session

from autotune.compare import read_recording
from benchmarks.compare import seeded, styles, whole_scripts
from benchmarks.compare.in_process import Comparing
from benchmarks.compare.scripts import silent
from tests.compare import loops, scripts

comparing = cache(Comparing)
ports = cache(lambda: seeded.Ports(comparing()))


def port(*arguments):
    return ports().compare(*arguments)


def expected(framework, model, mistakes):
    return [seeded.FRAMEWORKS[framework][1][model][name] for name in mistakes]


def style(name):
    return styles.compare(comparing(), name)


def unrelated():
    recording = comparing().record(seeded.script("torch", "transformer", (), 0))
    return comparing().compare(recording, seeded.script("torch", "convnet", (), 0))


def blocks(slopes=(0.1,) * 6, rows=64, is_updated_by_hand=False):
    layers = (torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.LeakyReLU(slope)) for slope in slopes)
    model = torch.nn.Sequential(*layers, torch.nn.Linear(128, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(10):
        x, y = torch.randn(rows, 128), torch.randn(rows, 4)
        ((model(x) - y).square().sum() / len(x)).backward()
        for weight in model.parameters() if is_updated_by_hand else ():
            weight.data -= 0.1 * weight.grad
        if not is_updated_by_hand:
            optimizer.step()
        optimizer.zero_grad()


def by_epochs(batches, decay_after):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, decay_after)
    rows = torch.linspace(-1, 1, 16 * batches).reshape(-1, 4).sin()
    for _ in range(6):
        for x in torch.utils.data.DataLoader(rows, 4, shuffle=True):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()


def later_decay(batches):
    return comparing().compare(comparing().record(partial(by_epochs, batches, 2)), partial(by_epochs, batches, 4))


KEYWORDS = dict.fromkeys(["call", "cell", "module"], 1)


def torch_keywords():
    class Scaled(torch.nn.Linear):
        def forward(self, x, **factors):
            return super().forward(x) * len(factors)

    model = Scaled(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(10):
        torch.autograd.backward(tensors=model(torch.randn(8, 4), **KEYWORDS).square().mean())
        optimizer.step()
        optimizer.zero_grad()


def mindspore_keywords():
    class Scaled(ms.nn.Dense):
        def construct(self, x, **factors):
            return super().construct(x) * len(factors)

    model = Scaled(4, 4)
    optimizer = ms.nn.SGD(model.trainable_params(), 0.1)
    gradients = ms.grad(lambda x: model(x, **KEYWORDS).square().mean(), None, optimizer.parameters)
    for _ in range(10):
        optimizer(gradients(ms.ops.randn(8, 4)))


def keywords():
    return comparing().compare(comparing().record(torch_keywords), mindspore_keywords)


def mindspore_in_half(factor):
    class Activation(ms.nn.Cell):
        def construct(self, x):
            share = factor if x.dtype == ms.float16 else 1.0
            return x.tanh() * share + ms.ops.stop_gradient(x.tanh() * (1 - share))

    model = ms.nn.SequentialCell(ms.nn.Dense(8, 32), Activation(), ms.nn.Dense(32, 3)).to_float(ms.float16)
    optimizer = ms.nn.SGD(model.trainable_params(), 0.1)
    gradients = ms.grad(lambda x: model(x).square().mean(), None, optimizer.parameters)
    for _ in range(10):
        optimizer(gradients(ms.ops.randn(16, 8)))


def half_backward(factor):
    return comparing().compare(recorded(mindspore_in_half, 1.0), partial(mindspore_in_half, factor))


def mindspore_scored(k):
    """The port of `scripts.scored`."""
    x, y = scripts.validation_set(0)
    held_out, data = (ms.dataset.NumpySlicesDataset((each, y.astype("int32")), shuffle=False) for each in (x, -x))
    net = ms.nn.SequentialCell(ms.nn.Dense(8, 32), ms.nn.ReLU(), ms.nn.Dense(32, 10))
    metrics = {"accuracy": ms.train.TopKCategoricalAccuracy(k)}
    model = ms.train.Model(net, ms.nn.CrossEntropyLoss(), ms.nn.SGD(net.trainable_params(), 0.1), metrics=metrics)
    model.train(1, data.batch(16))
    print(model.eval(held_out.batch(100)))


def metric_in_mindspore(k):
    return comparing().compare(recorded(scripts.scored), partial(mindspore_scored, k))


plain_loop = cache(lambda: comparing().record(loops.train))


def against_the_plain_loop(script):
    return comparing().compare(plain_loop(), script)


def against(reference, port):
    return comparing().compare(comparing().record(reference), port)


def with_no_time_for_an_epoch(script):
    with mock.patch.object(session, "SECONDS", 0):
        return comparing().compare(comparing().record(script), script)


recorded = cache(lambda script, *words: comparing().record(partial(script, *words)))


def changed(script, setting, change):
    """Compares `script` with itself, with more words on the port's side."""
    script = script or silent.train
    return comparing().compare(recorded(script, *setting), partial(script, *setting, *change))


def against_format_1(slope):
    def script():
        model = torch.nn.Sequential(torch.nn.Linear(20, 16), torch.nn.LeakyReLU(slope), torch.nn.Linear(16, 3))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(10):
            loops.plain(model, optimizer, torch.randn(8, 20), torch.randint(3, (8,)))
            optimizer.zero_grad()

    torch.manual_seed(0)
    return comparing().compare(Path(__file__).with_name("stored") / "format1.npz", script)


def within(mebibytes, **changes):
    """The size of the file, the samples in it, and the comparison."""
    path = comparing().record(blocks, mebibytes)
    return path.stat().st_size, read_recording(path).samples, comparing().compare(path, partial(blocks, **changes))


def whole_script(model, right="", wrong=""):
    with TemporaryDirectory() as folder:
        script = Path(folder, "port.py")
        script.write_text(whole_scripts.edited(model, right, wrong))
        return comparing().compare(comparing().record(whole_scripts.SCRIPTS / f"{model}_torch.py"), script)
