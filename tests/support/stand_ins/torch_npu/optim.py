import torch


def _combined(tensors):
    """Moves the tensors into one buffer, of which each becomes a view."""
    buffer = torch.cat([x.detach().flatten() for x in tensors])
    for x, part in zip(tensors, buffer.split([x.numel() for x in tensors]), strict=True):
        x.data = part.view_as(x)
    return buffer


class NpuFusedAdamW(torch.optim.Optimizer):
    """It steps on combined buffers, so it never sees a tensor that is put in `grad` after its first update."""

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-2):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        self._buffers = []

    def _combine(self):
        for group in [] if self._buffers else self.param_groups:
            if weights := [x for x in group["params"] if x.grad is not None]:
                for x in weights:
                    self.state[x].update(step=0, exp_avg=torch.zeros_like(x), exp_avg_sq=torch.zeros_like(x))
                moments = ([self.state[x][name] for x in weights] for name in ("exp_avg", "exp_avg_sq"))
                self._buffers.append((group, weights, *map(_combined, (weights, [x.grad for x in weights], *moments))))

    @torch.no_grad()
    def zero_grad(self, set_to_none=False):
        if set_to_none:
            raise ValueError("set_to_none is not supported in fused optimizers")
        self._combine()
        for _, _, _, gradient, _, _ in self._buffers:
            gradient.zero_()

    @torch.no_grad()
    def step(self):
        self._combine()
        for group, weights, weight, gradient, mean, square in self._buffers:
            for x in weights:
                self.state[x]["step"] += 1
            (first, second), count = group["betas"], self.state[weights[0]]["step"]
            mean.lerp_(gradient, 1 - first)
            square.lerp_(gradient.square(), 1 - second)
            spread = (square / (1 - second**count)).sqrt() + group["eps"]
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(group["lr"] / (1 - first**count) * mean / spread)
