"""Skip connections, a transposed convolution, and a loss of two parts."""

import torch
from torch import nn


def double(a, b):
    return nn.Sequential(
        *(nn.Conv2d(a, b, 3, padding=1, bias=False), nn.BatchNorm2d(b), nn.ReLU(inplace=True)),
        *(nn.Conv2d(b, b, 3, padding=2, dilation=2, bias=False), nn.BatchNorm2d(b), nn.ReLU(inplace=True)),
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.inc, self.down = double(3, 8), nn.Sequential(nn.AvgPool2d(2), double(8, 16))
        self.up, self.merge, self.outc = nn.ConvTranspose2d(16, 8, 2, stride=2), double(16, 8), nn.Conv2d(8, 1, 1)

    def forward(self, x):
        skip = self.inc(x)
        return self.outc(self.merge(torch.cat([skip, self.up(self.down(skip))], dim=1)))


def dice(logits, mask):
    p = torch.sigmoid(logits)
    return 1 - ((2 * (p * mask).sum((1, 2, 3)) + 1) / ((p + mask).sum((1, 2, 3)) + 1)).mean()


torch.manual_seed(3)
net, bce = UNet(), nn.BCEWithLogitsLoss(pos_weight=torch.tensor([2.0]))
optimizer = torch.optim.Adam(net.parameters(), lr=3e-4, betas=(0.9, 0.99))
batches = [{"image": torch.rand(6, 3, 16, 16), "mask": torch.rand(6, 1, 16, 16) > 0.7} for _ in range(30)]
for batch in batches:
    mask = batch["mask"].float()
    logits = net(batch["image"])
    loss = bce(logits, mask)
    loss += dice(logits, mask)
    optimizer.zero_grad(set_to_none=True)
    loss.backward()
    optimizer.step()
