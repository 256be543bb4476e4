"""Saves over a checkpoint after every step, as its argument says, and leaves a child behind."""

import os
import subprocess
import sys
from pathlib import Path

import torch

Path("pids").write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '300'], start_new_session=True).pid}")
model = torch.nn.Sequential(torch.nn.Linear(20, 16), torch.nn.LeakyReLU(), torch.nn.Linear(16, 3))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
torch.save(model.state_dict(), "last.ckpt")
try:
    for _ in range(20):
        torch.nn.functional.cross_entropy(model(torch.randn(8, 20)), torch.randint(3, (8,))).backward()
        optimizer.step()
        optimizer.zero_grad()
        print("one step")
        if sys.argv[1] == "replace":
            Path("last.ckpt").unlink()
        torch.save(model.state_dict(), "last.ckpt")
finally:
    Path("last.ckpt").write_text("saved on the way out")
