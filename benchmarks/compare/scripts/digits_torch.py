"""Functions between the layers, a loader, Adadelta, and a test before each epoch."""

import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 8, 5)
        self.conv2 = nn.Conv2d(8, 16, 3)
        self.drop = nn.Dropout2d(0.25)
        self.fc1 = nn.Linear(16 * 3 * 3, 32)
        self.fc2 = nn.Linear(32, 10)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = self.drop(F.relu(F.max_pool2d(self.conv2(x), 2)))
        x = F.relu(self.fc1(x.view(x.size(0), -1)))
        return F.log_softmax(self.fc2(F.dropout(x, 0.4, self.training)), dim=1)


torch.manual_seed(1)
images = (torch.rand(320, 1, 20, 20) ** 3 - 0.25) / 0.28
loader = torch.utils.data.DataLoader(
    torch.utils.data.TensorDataset(images, torch.randint(10, (320,))), batch_size=32, shuffle=True
)
model = Net()
optimizer = torch.optim.Adadelta(model.parameters(), lr=1.0)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.7)
for epoch in range(5):
    model.eval()
    with torch.no_grad():
        print(epoch, sum((model(x).argmax(1) == y).sum().item() for x, y in loader))
    model.train()
    for x, y in loader:
        optimizer.zero_grad()
        loss = F.nll_loss(model(x), y)
        loss.backward()
        optimizer.step()
    scheduler.step()
