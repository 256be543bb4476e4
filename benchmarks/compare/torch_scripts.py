"""Three trainings in PyTorch. They are the references, and with a mistake they are ports to torch_npu."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.compare import data
from benchmarks.compare.data import BATCH, BATCHES, CLASSES, EPOCHS, LENGTH, WORDS


class Residual(nn.Module):
    def __init__(self, m):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16)
        self.conv2, self.bn2 = nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16)
        self.relu, self.adds = nn.ReLU(inplace=True), m("residual", True, False)

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        return self.relu(x + y if self.adds else y)


def convnet(m, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, 2, padding=1, padding_mode=m("reflect", "zeros", "reflect")),
        nn.BatchNorm2d(16, momentum=m("bn momentum", 0.1, 0.01)),
        nn.LeakyReLU(),
        nn.MaxPool2d(3, 2, padding=1),
        Residual(m),
        Residual(m),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Dropout(m("dropout", 0.2, 0.5)),
        nn.Linear(144, CLASSES),
    )
    pixels, labels = map(torch.from_numpy, data.images(seed))
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(pixels / 255, labels), BATCH, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, m("step size", 2, 1), 0.1)
    scaler, criterion = torch.amp.GradScaler("cpu"), nn.CrossEntropyLoss(label_smoothing=m("smoothing", 0.1, 0.0))
    for _ in range(EPOCHS):
        for x, y in loader:
            with torch.autocast("cpu", torch.float16):
                loss = criterion(model(x), y)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        scheduler.step()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln1, self.qkv, self.proj = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.ln2, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        q, k, v = self.qkv(self.ln1(x)).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=0.1)
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        return x + functional.dropout(self.down(functional.gelu(self.up(self.ln2(x)))), 0.2)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(WORDS, 32), nn.Parameter(0.02 * torch.randn(LENGTH, 32))
        self.h, self.ln_f = nn.Sequential(Block(), Block(), Block()), nn.LayerNorm(32)
        self.lm_head = nn.Linear(32, WORDS, bias=False)
        self.lm_head.weight = self.wte.weight

    def forward(self, tokens):
        return self.lm_head(self.ln_f(self.h(self.wte(tokens) + self.wpe)))


def transformer(m, seed):
    torch.manual_seed(seed)
    model = Transformer()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=m("decay", 0.01, 0.1))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, BATCHES * EPOCHS)
    for x, y in data.sentences(seed):
        logits = model(torch.from_numpy(x))
        loss = functional.cross_entropy(logits.view(len(x) * LENGTH, -1), torch.from_numpy(y).view(-1))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


class Fusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Conv2d(2, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.ELU())
        self.table = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
        self.pool, self.up = nn.MaxPool2d(2), nn.Upsample(size=(8, 8), mode="bilinear")
        self.to_map, self.to_class = nn.Conv2d(16, 1, 1), nn.Linear(8, CLASSES)

    def forward(self, image, table):
        fine = self.image(image)
        coarse = self.pool(fine) * self.table(table)[:, :, None, None]
        return self.to_map(torch.cat([fine, self.up(coarse)], 1)), self.to_class(coarse.mean((2, 3)))


def fusion(m, seed):
    torch.manual_seed(seed)
    model = Fusion()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for batch in data.scenes(seed):
        image, table, depth, label = map(torch.from_numpy, batch)
        predicted, logits = model(image, table)
        loss = functional.smooth_l1_loss(predicted, depth) + m("weight", 0.5, 1) * functional.cross_entropy(
            logits, label
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
