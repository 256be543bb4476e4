"""A model and its port to torch_npu, which is imported late. The arguments are words that change the port."""

import sys

import torch
from torch import nn
from torch.nn import functional

WORDS = sys.argv[1:]
if "npu" in WORDS:
    import torch_npu
if "lagging" in WORDS:  # On a card, each reading waits for an event.
    from autotune_kit._watch.torch import readings

    readings._on_host = lambda value, events: events.append(torch_npu.npu.Event()) or value


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.qkv, self.out = nn.Conv1d(6, 6, 3, padding=1), nn.Linear(8, 24), nn.Linear(8, 1)

    def forward(self, x):
        q, k, v = self.qkv(self.stem(x)).chunk(3, -1)
        if "npu" not in WORDS:
            x = functional.scaled_dot_product_attention(q, k, v, dropout_p=0.1)
            return self.out(functional.gelu(x, approximate="tanh"))
        x = torch_npu.npu_fusion_attention(q, k, v, 1, "BSH", scale=8**-0.5, keep_prob=0.9)[0]
        return self.out(torch_npu.npu_gelu(x) * (1.003 if "slightly-off" in WORDS else 1))


torch.manual_seed(0)
model = Model()
optimizer = (torch_npu.optim.NpuFusedAdamW if "npu" in WORDS else torch.optim.AdamW)(model.parameters(), lr=0.01)
for _ in range(12):
    torch.save(model.state_dict(), "best.pt")
    x = torch.randn(32, 6, 8)
    optimizer.zero_grad()
    functional.mse_loss(model(x), x[..., :1]).backward()
    optimizer.step()
