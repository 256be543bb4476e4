"""One encoder called on three images, with squeeze and excitation, and a triplet loss."""

import torch
from torch import nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 12, 3, 2, 1), nn.PReLU(12))
        self.depthwise = nn.Sequential(nn.Conv2d(12, 12, 3, 1, 1, groups=12, bias=False), nn.BatchNorm2d(12))
        self.act, self.squeeze = nn.Hardswish(), nn.AdaptiveAvgPool2d(1)
        self.excite = nn.Sequential(nn.Conv2d(12, 4, 1), nn.ReLU(), nn.Conv2d(4, 12, 1), nn.Hardsigmoid())
        self.project = nn.Linear(12, 16)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight)

    def forward(self, x):
        x = self.stem(x)
        y = self.act(self.depthwise(x))
        x = x + y * self.excite(self.squeeze(y))
        return nn.functional.normalize(self.project(x.mean((2, 3))), dim=1)


def main():
    torch.manual_seed(11)
    encoder, criterion = Encoder(), nn.TripletMarginLoss(margin=0.3)
    optimizer = torch.optim.SGD(encoder.parameters(), 0.02, momentum=0.9, weight_decay=5e-4)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5], 0.1)
    triplets = torch.utils.data.TensorDataset(*torch.randn(3, 120, 3, 16, 16))
    for _ in range(6):
        for anchor, positive, negative in torch.utils.data.DataLoader(triplets, 10):
            loss = criterion(encoder(anchor), encoder(positive), encoder(negative))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        scheduler.step()


if __name__ == "__main__":
    main()
