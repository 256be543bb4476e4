"""A learned down-sampler and its MS-SSIM loss, written as one would for fp32."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops

MARGIN = 3  # pixels that the two unpadded convolutions lose on each side


class DownSampler(nn.Cell):
    """Halves a grey image."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, channels, 4, stride=2, pad_mode="valid", has_bias=True)
        self.relu = nn.ReLU()
        self.conv2 = nn.Conv2d(channels, 1, 3, pad_mode="valid", has_bias=True, bias_init=0.4)

    def construct(self, image: ms.Tensor) -> ms.Tensor:
        return self.conv2(self.relu(self.conv1(image - 0.5)))


class Enlarge(nn.Cell):
    def construct(self, image: ms.Tensor) -> ms.Tensor:
        return ops.interpolate(image, size=(2 * image.shape[2], 2 * image.shape[3]), mode="bilinear")


class MSSSIM(nn.Cell):
    """Multi-scale structural similarity (Wang, Simoncelli and Bovik, 2003), at two scales."""

    def __init__(self, width: int = 7, sigma: float = 1.5) -> None:
        super().__init__()
        bell = np.exp(-((np.arange(width) - width // 2) ** 2) / (2 * sigma**2))
        self.window = ms.Tensor(np.outer(bell, bell)[None, None] / bell.sum() ** 2, ms.float32)
        self.blur = ops.Conv2D(out_channel=1, kernel_size=width)
        self.halve = ops.AvgPool(kernel_size=2, strides=2)

    def construct(self, x: ms.Tensor, y: ms.Tensor) -> ms.Tensor:
        _, _, fine = self.compare(x, y)
        product, squares, coarse = self.compare(self.halve(x), self.halve(y))
        luminance = (2 * product + 0.01**2) / (squares + 0.01**2)
        return (positive(fine.mean((1, 2, 3))) ** 0.3 * positive((luminance * coarse).mean((1, 2, 3))) ** 0.7).mean()

    def compare(self, x: ms.Tensor, y: ms.Tensor) -> tuple[ms.Tensor, ms.Tensor, ms.Tensor]:
        mean_x, mean_y = self.blur(x, self.window), self.blur(y, self.window)
        product, square_x, square_y = mean_x * mean_y, mean_x * mean_x, mean_y * mean_y
        covariance = self.blur(x * y, self.window) - product
        variance_x, variance_y = self.blur(x * x, self.window) - square_x, self.blur(y * y, self.window) - square_y
        return product, square_x + square_y, (2 * covariance + 0.03**2) / (variance_x + variance_y + 0.03**2)


def positive(similarity: ms.Tensor) -> ms.Tensor:
    """Unlike `ops.maximum` and `ops.clamp`, this lets a NaN show."""
    return ops.where(similarity < 1e-3, 1e-3, similarity)


class Reconstruction(nn.Cell):
    """The loss: how unlike the photo its down-sampled copy is, once enlarged again."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.net = DownSampler(channels)
        self.enlarge = Enlarge()
        self.msssim = MSSSIM()

    def construct(self, crops: ms.Tensor) -> ms.Tensor:
        return 1 - self.msssim(self.enlarge(self.net(crops)), crops[:, :, MARGIN:-MARGIN, MARGIN:-MARGIN])
