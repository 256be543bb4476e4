"""The ways in which MindSpore scripts train, with nothing of ours in them. Each returns its losses."""

import mindspore as ms
import numpy as np
from mindspore import amp, nn, ops


class Gain(nn.Cell):
    """The square of a loud input overflows, and the output becomes 0."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm((4,))

    def construct(self, x):
        return self.norm(x * ops.stop_gradient(ops.rsqrt((x * x).mean(-1, keep_dims=True)))) * 1.001


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.body = nn.SequentialCell(nn.Dense(4, 4), Gain())
        self.head = nn.Dense(4, 4)

    def construct(self, x):
        return self.head(self.body(x))


class Line(nn.Cell):
    """Under `Total`, its gradient is its input."""

    def __init__(self):
        super().__init__()
        self.weight = ms.Parameter(ms.Tensor([0.0]), name="weight")

    def construct(self, x):
        return self.weight * x


class Total(nn.Cell):
    def construct(self, output, label):
        return (output * label).sum()


class Job:
    def __init__(self, network, loss, batches, level="O2", scale=None, optimizer=None):
        self.network, self.loss, self.level, self.scale = network, loss, level, scale
        self.batches = [tuple(np.float32(part) for part in batch) for batch in batches]
        self.optimizer = (optimizer or sgd)(network)

    def tensors(self):
        return [tuple(map(ms.Tensor, batch)) for batch in self.batches]


def sgd(network, rate=0.1, **options):
    return nn.SGD(network.trainable_params(), rate, **options)


def fragile(loudness=1000, steps=3, **options):
    ms.set_seed(0)
    x = np.random.default_rng(0).normal(size=(8, 4))
    return Job(Net(), nn.MSELoss(), [(loudness * x, x)] * steps, **options)


def line(*gradients, **options):
    return Job(Line(), Total(), [([value], [1.0]) for value in gradients], **options)


def model(job, mode=ms.GRAPH_MODE, sink=False):
    ms.set_context(mode=mode)
    losses = []
    note = ms.train.LambdaCallback(on_train_step_end=lambda run: losses.append(float(run.original_args().net_outputs)))
    manager = job.scale and amp.FixedLossScaleManager(job.scale, drop_overflow_update=False)
    trainer = ms.train.Model(job.network, job.loss, job.optimizer, amp_level=job.level, loss_scale_manager=manager)
    data = ms.dataset.NumpySlicesDataset(tuple(map(np.stack, zip(*job.batches, strict=True))), shuffle=False)
    trainer.train(1, data, callbacks=note, dataset_sink_mode=sink)
    return losses


class OwnStep(nn.Cell):
    """As ModelZoo's scripts write it."""

    def __init__(self, network, optimizer, sens):
        super().__init__(auto_prefix=False)
        self.grad = ops.GradOperation(get_by_list=True, sens_param=True)
        self.net, self.optimizer, self.sens = network.set_grad(), optimizer, sens

    def construct(self, x, y):
        loss = self.net(x, y)
        gradients = self.grad(self.net, self.optimizer.parameters)(x, y, ops.ones_like(loss) * self.sens)
        return ops.depend(loss, self.optimizer(gradients))


def cell(job):
    ms.set_context(mode=ms.PYNATIVE_MODE)
    network = nn.WithLossCell(amp.auto_mixed_precision(job.network, job.level), job.loss)
    step = OwnStep(network, job.optimizer, job.scale or 1.0)
    return [float(step(*batch)) for batch in job.tensors()]


def loop(job, compiled=lambda step: step):
    ms.set_context(mode=ms.PYNATIVE_MODE)
    network, criterion, optimizer = amp.auto_mixed_precision(job.network, job.level), job.loss, job.optimizer

    def forward(x, y):
        output = network(x)
        return criterion(output, y), output

    gradient = ms.value_and_grad(forward, None, optimizer.parameters, has_aux=True)

    def step(x, y):
        (loss, _), gradients = gradient(x, y)
        optimizer(gradients)
        return loss

    step = compiled(step)
    return [float(step(*batch)) for batch in job.tensors()]


def jit_loop(job):
    return loop(job, ms.jit)


def scaler_loop(job):
    ms.set_context(mode=ms.PYNATIVE_MODE)
    network, criterion, optimizer = amp.auto_mixed_precision(job.network, job.level), job.loss, job.optimizer
    scaler = amp.DynamicLossScaler(1024, 2, 1000)

    def forward(x, y):
        return scaler.scale(criterion(network(x), y))

    gradient = ms.value_and_grad(forward, None, optimizer.parameters)

    @ms.jit
    def step(x, y):
        loss, gradients = gradient(x, y)
        loss, gradients, is_finite = scaler.unscale(loss), scaler.unscale(gradients), amp.all_finite(gradients)
        if is_finite:
            optimizer(gradients)
        scaler.adjust(is_finite)
        return loss

    return [float(step(*batch)) for batch in job.tensors()]


def by_keyword(job):
    ms.set_context(mode=ms.PYNATIVE_MODE)
    network = amp.auto_mixed_precision(network=job.network, amp_level=job.level)

    def forward(x, label):
        return job.loss(network(x), label)

    gradient = ms.value_and_grad(fn=forward, grad_position=None, weights=job.optimizer.parameters)
    losses = []
    for x, label in job.tensors():
        loss, gradients = gradient(x, label=label)
        job.optimizer(gradients=gradients)
        losses.append(float(loss))
    return losses


def eager_model(job):
    return model(job, ms.PYNATIVE_MODE)


def two_networks(job):
    """A second gradient function and optimizer beside the first, as in a GAN."""
    ms.set_context(mode=ms.PYNATIVE_MODE)
    student, critic = amp.auto_mixed_precision(job.network, job.level), nn.Dense(4, 1)
    critic_optimizer, criterion = sgd(critic), job.loss
    of_student = ms.value_and_grad(lambda x, y: criterion(student(x), y), None, job.optimizer.parameters)
    of_critic = ms.value_and_grad(lambda y: (critic(y) ** 2).mean(), None, critic_optimizer.parameters)
    losses = []
    for x, y in job.tensors():
        for optimizer, gradient, batch in ((job.optimizer, of_student, (x, y)), (critic_optimizer, of_critic, (y,))):
            loss, gradients = gradient(*batch)
            optimizer(gradients)
            losses.append(float(loss))
    return losses
