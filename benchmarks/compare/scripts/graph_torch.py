"""One whole graph at every step, with the loss on some of its nodes."""

import torch
import torch.nn.functional as F
from torch import nn


class GraphConvolution(nn.Module):
    def __init__(self, a, b):
        super().__init__()
        self.weight, self.bias = nn.Parameter(nn.init.xavier_uniform_(torch.empty(a, b))), nn.Parameter(torch.zeros(b))

    def forward(self, x, adjacency):
        return adjacency @ (x @ self.weight) + self.bias


class GCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.gc1, self.gc2 = GraphConvolution(18, 16), GraphConvolution(16, 4)

    def forward(self, x, adjacency):
        return F.log_softmax(self.gc2(F.dropout(F.relu(self.gc1(x, adjacency)), 0.5), adjacency), 1)


torch.manual_seed(23)
x, labels, train = torch.rand(50, 18), torch.randint(4, (50,)), torch.arange(20)
adjacency = F.normalize((torch.rand(50, 50) < 0.1) + torch.eye(50), p=1)
model = GCN()
optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)
for _ in range(30):
    optimizer.zero_grad()
    F.nll_loss(model(x, adjacency)[train], labels[train]).backward()
    optimizer.step()
