"""Projection shortcuts, autocast, no decay on norms and biases, and a rate that the loop sets."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class BasicBlock(nn.Module):
    def __init__(self, a, b, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(a, b, 3, stride, 1, bias=False), nn.BatchNorm2d(b)
        self.conv2, self.bn2 = nn.Conv2d(b, b, 3, 1, 1, bias=False), nn.BatchNorm2d(b)
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut = nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(a, b, 1, bias=False), nn.BatchNorm2d(b))

    def forward(self, x):
        out = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        out += self.shortcut(x)
        return F.relu(out)


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 8, 3, 1, 1, bias=False), nn.BatchNorm2d(8)
        self.layers = nn.Sequential(BasicBlock(8, 8, 1), BasicBlock(8, 16, 2), BasicBlock(16, 16, 1))
        self.linear = nn.Linear(16, 10)

    def forward(self, x):
        out = self.layers(F.relu(self.bn1(self.conv1(x))))
        return self.linear(torch.flatten(F.adaptive_avg_pool2d(out, 1), 1))


torch.manual_seed(13)
net, criterion = ResNet(), nn.CrossEntropyLoss(label_smoothing=0.1)
decayed, others = ([p for p in net.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
optimizer = torch.optim.SGD([{"params": decayed, "weight_decay": 5e-4}, {"params": others}], 0.1, 0.9)
images, labels = torch.randn(160, 3, 12, 12), torch.randint(10, (160,))
for step in range(100):
    for group in optimizer.param_groups:
        group["lr"] = 0.1 * min((step + 1) / 5, 0.5 + 0.5 * math.cos(math.pi * step / 100))
    rows = torch.randint(160, (16,))
    with torch.autocast("cpu", torch.bfloat16):
        loss = criterion(net(images[rows]), labels[rows])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
