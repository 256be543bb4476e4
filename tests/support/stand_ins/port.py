"""A model and its port to torch_npu, which is imported late. The arguments are words that change the port."""

import sys

import torch
from torch import nn
from torch.nn import functional

WORDS = sys.argv[1:]
DEVICE = "npu" if "npu" in WORDS else "cpu"
if DEVICE == "npu":
    import torch_npu
    from torch_npu.kernels import WRONG

    torch_npu.device.planted.update(WRONG[word] for word in WORDS if word in WRONG)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.qkv, self.out = nn.Conv1d(6, 6, 3, padding=1), nn.Linear(8, 24), nn.Linear(8, 1)

    def forward(self, x):
        q, k, v = self.qkv(self.stem(x)).chunk(3, -1)
        if DEVICE == "cpu":
            x = functional.scaled_dot_product_attention(q, k, v, dropout_p=0.1)
            return self.out(functional.gelu(x, approximate="tanh"))
        x = torch_npu.npu_fusion_attention(q, k, v, 1, "BSH", scale=8**-0.5, keep_prob=0.9)[0]
        x = torch_npu.npu_gelu(x, approximate="tanh")
        return self.out(x * (1.003 if "slightly-off" in WORDS else 1))


torch.manual_seed(0)
model = Model().to(DEVICE)
optimizer = (torch_npu.optim.NpuFusedAdamW if DEVICE == "npu" else torch.optim.AdamW)(model.parameters(), lr=0.01)
for _ in range(2 if "short" in WORDS else 12):
    torch.save(model.state_dict(), "best.pt")
    x = torch.randn(32, 6, 8).to(DEVICE)
    optimizer.zero_grad()
    loss = functional.mse_loss(model(x), x[..., :1])
    if "masked" in WORDS:  # On a first-generation 910 this saturates, and does no harm.
        loss = loss + (x.new_full((2,), torch.finfo(x.dtype).min) * 2).exp().sum()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.6f}")
