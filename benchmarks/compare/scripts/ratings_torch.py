"""Users and items with two embeddings each, some features, and two batches to an update."""

import torch
from torch import nn


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.user_mf, self.item_mf = nn.Embedding(60, 8), nn.Embedding(80, 8)
        self.user_mlp, self.item_mlp = nn.Embedding(60, 8), nn.Embedding(80, 8)
        self.tower = nn.Sequential(nn.Linear(21, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 8))
        self.predict = nn.Linear(16, 1)
        for table in (self.user_mf, self.item_mf, self.user_mlp, self.item_mlp):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, user, item, features):
        product = self.user_mf(user) * self.item_mf(item)
        deep = self.tower(torch.cat([self.user_mlp(user), self.item_mlp(item), features], -1))
        return torch.sigmoid(self.predict(torch.cat([product, deep], -1))).squeeze(-1)


torch.manual_seed(19)
model = Recommender()
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
for step in range(1, 61):
    user, item, features, clicked = (
        torch.randint(60, (32,)),
        torch.randint(80, (32,)),
        torch.randn(32, 5),
        torch.rand(32),
    )
    (nn.functional.binary_cross_entropy(model(user, item, features), (clicked < 0.3).float()) / 2).backward()
    if step % 2 == 0:
        optimizer.step()
        optimizer.zero_grad()
