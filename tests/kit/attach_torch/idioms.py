"""One loop, and the other things that scripts do around it."""

import copy
import io

import torch
from torch import nn

from tests.kit.attach_torch.scripts import HALF, Net, autocast, batch


class Loop:
    dtype = HALF  # of autocast

    def before(self):
        pass

    def loss(self, x, target):
        return self.model(x, target)[1]

    def backward(self, loss):
        loss.backward()

    def update(self):
        self.optimizer.step()

    @classmethod
    def train(cls):
        torch.manual_seed(0)
        self, losses = cls(), []
        self.model = Net()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.02)
        self.before()
        for _ in range(4):
            self.model.zero_grad()
            with autocast(self.dtype):
                loss = self.loss(*batch())
            self.backward(loss)
            self.update()
            losses.append(loss.item())
        return losses, self.model


class Traced(Loop):
    def before(self):
        x, _ = batch()
        torch.jit.trace(self.model.eval(), x)(x)
        self.model.train()


class Exported(Loop):
    def before(self):
        self.program = torch.export.export(self.model, batch()[:1])


class PerSampleGradients(Loop):
    def before(self):
        torch.func.vmap(torch.func.grad(lambda x: self.model.stem(x).sum()))(batch()[0])


class SavedWhole(Loop):
    def before(self):
        torch.save((self.model, self.optimizer), file := io.BytesIO())
        self.model, self.optimizer = torch.load(io.BytesIO(file.getvalue()), weights_only=False)


class ClampedGradients(Loop):
    def before(self):
        for weight in self.model.parameters():
            weight.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))


class SecondDerivative(Loop):
    def backward(self, loss):
        loss.backward(create_graph=True)
        weight = self.model.head.weight
        weight.grad = weight.grad.detach() + torch.autograd.grad(weight.grad.sum(), weight)[0] / 100


class UpdatedInBackward(Loop):
    def before(self):
        for weight in self.model.parameters():
            optimizer = torch.optim.SGD([weight], 0.02)
            weight.register_post_accumulate_grad_hook(lambda _, optimizer=optimizer: optimizer.step())

    def update(self):
        pass


class FrozenForBackward(Loop):
    def backward(self, loss):
        self.model.stem.requires_grad_(False)
        loss.backward()
        self.model.stem.requires_grad_(True)


class StepByKeyword(Loop):
    class Optimizer(torch.optim.SGD):
        def step(self, closure=None, *, epoch):
            super().step(closure)

    def before(self):
        self.optimizer = self.Optimizer(self.model.parameters(), 0.02)

    def update(self):
        self.optimizer.step(epoch=1)


class CollectedFeatures(Loop):
    class Collecting(nn.Linear):
        def forward(self, x, features):
            features.append(super().forward(x))

    def before(self):
        self.model.stem = self.Collecting(4, 8)

    def loss(self, x, target):
        self.model.stem(x, features := [])
        return (self.model.head(features[0]) - target).square().mean()


class EvaluatedInHalf(Loop):
    def update(self):
        self.optimizer.step()
        with torch.no_grad():
            self.model.to(HALF)(batch()[0].to(HALF))
        self.model.float()


class CopyEvaluatedInHalf(Loop):
    def update(self):
        self.optimizer.step()
        with torch.no_grad():
            copy.deepcopy(self.model).to(HALF)(batch()[0].to(HALF))


class HalfAndEvaluatedFirst(Loop):
    dtype = None

    def before(self):
        self.model.to(HALF)
        with torch.inference_mode():
            self.model(batch()[0].to(HALF))

    def loss(self, x, target):
        return super().loss(x.to(HALF), target)
