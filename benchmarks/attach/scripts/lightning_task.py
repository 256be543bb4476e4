"""A Lightning classifier in fp16 whose pooling sums before it divides."""

import sys

import pytorch_lightning as lightning
import torch
from torch import nn


class Energy(nn.Module):
    def forward(self, x):
        large = 100 * x
        return (large.mT @ large).diagonal(dim1=1, dim2=2) / (1e4 * x.shape[1])


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 16), nn.GELU(), Energy())
        self.head = nn.Linear(16, 4)

    def logits(self, x):
        # On a CPU, Lightning would turn `precision="16-mixed"` into bf16.
        with torch.autocast("cpu", torch.float16, enabled="--fp32" not in sys.argv):
            return self.head(self.encoder(x)).float()

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.logits(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def signals(count):
    """The label is the loudest of four channels."""
    labels = torch.randint(4, [count])
    return torch.randn(count, 64, 4) * (1 + nn.functional.one_hot(labels, 4)[:, None]), labels


lightning.seed_everything(0)
model = Classifier()
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*signals(1024)), 32, shuffle=True, num_workers=1)
trainer = lightning.Trainer(
    max_epochs=3, gradient_clip_val=1.0, logger=False, enable_checkpointing=False, enable_progress_bar=False
)
trainer.fit(model, loader)
x, labels = signals(512)
print("accuracy", (model.logits(x).argmax(1) == labels).float().mean().item())
