"""Implements the Gabor convolution of Yuan, Zhang and Wang (2020) and its regularizer."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reid_dist.errors import UserError

PARAMETERS = ("wavelength", "theta", "phi", "sigma", "gamma")


def get_parameter_ranges(size: int) -> Tensor:
    """Return the (5, 2) lower and upper bounds of `PARAMETERS` for kernels of width `size`."""
    scale = size / 7
    wavelength = [2, 20 * scale]  # wavelengths below 2 pixels cause aliasing
    return torch.tensor([wavelength, [0, math.pi], [-math.pi, math.pi], [0.5 * scale, 4 * scale], [0.2, 2]])


def compute_gabor_kernels(parameters: Tensor, size: int, imaginary: bool) -> Tensor:
    """Compute (..., size, size) kernels from `parameters` of shape (5, ...)."""
    wavelength, theta, phi, sigma, gamma = parameters[..., None, None]
    x = torch.arange(size, device=parameters.device, dtype=parameters.dtype) - (size - 1) / 2
    y = x[:, None]
    u = x * theta.cos() + y * theta.sin()
    v = -x * theta.sin() + y * theta.cos()
    # The lower bounds on sigma and wavelength prevent division by zero, and are far outside the valid ranges.
    envelope = torch.exp(-(u**2 + gamma**2 * v**2) / (2 * sigma.square().clamp_min(1e-4)))
    phase = 2 * math.pi * u / torch.where(wavelength.abs() < 1e-2, 1e-2, wavelength) + phi
    return envelope * (phase.sin() if imaginary else phase.cos())


class GaborConv2d(nn.Module):
    """Replaces a convolution with one Gabor function and one amplitude per pair of input and output channels."""

    ranges: Tensor

    def __init__(self, replaced: nn.Conv2d, imaginary: bool) -> None:
        super().__init__()
        self.size = replaced.kernel_size[0]
        self.imaginary = imaginary
        self.stride, self.padding, self.groups = replaced.stride[0], int(replaced.padding[0]), replaced.groups
        self.register_buffer("ranges", get_parameter_ranges(self.size)[:, :, None, None], persistent=False)
        self.bias = replaced.bias
        weight = replaced.weight.detach()
        low, high = self.ranges.unbind(1)
        # The shape is (5, out_channels, in_channels), in the order of PARAMETERS.
        self.kernel_parameters = nn.Parameter(low + torch.rand(5, *weight.shape[:2]) * (high - low))
        norms = compute_gabor_kernels(self.kernel_parameters.detach(), self.size, imaginary).norm(dim=(2, 3))
        self.amplitude = nn.Parameter(torch.randn_like(norms) * weight.norm(dim=(2, 3)) / norms.clamp_min(0.5))

    def compute_effective_weight(self) -> Tensor:
        """Return the convolution weight in fp32."""
        kernels = compute_gabor_kernels(self.kernel_parameters, self.size, self.imaginary)
        return self.amplitude[..., None, None] * kernels

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.compute_effective_weight(), self.bias, self.stride, self.padding, 1, self.groups)

    def compute_range_violation(self) -> Tensor:
        """Return each parameter's distance from its valid range. The regularizer is the sum of these hinge terms."""
        low, high = self.ranges.unbind(1)
        return F.relu(low - self.kernel_parameters) + F.relu(self.kernel_parameters - high)

    def compute_max_range_excess(self) -> float:
        """Return the maximum range violation, as a fraction of the width of the range."""
        low, high = self.ranges.unbind(1)
        return (self.compute_range_violation() / (high - low)).max().item()

    @torch.no_grad()
    def fit_kernels(self, kernels: Tensor, starts: int = 16, steps: int = 200) -> None:
        """Approximate pretrained (out, in, size, size) `kernels`, to preserve the input of later layers."""
        # float64 prevents machine-dependent rounding from changing which initialization is selected.
        target = kernels.double().flatten(0, 1)
        low, high = self.ranges.double().unbind(1)
        position = torch.rand(5, starts, len(target), dtype=torch.float64, requires_grad=True)  # 0 to 1 per range

        def evaluate_candidates() -> tuple[Tensor, Tensor, Tensor]:
            parameters = low + position * (high - low)
            unit_kernels = compute_gabor_kernels(parameters, self.size, self.imaginary)
            overlap = (unit_kernels * target).sum((2, 3))
            amplitude = overlap / (unit_kernels.square().sum((2, 3)) + 1e-3)  # regularized least squares
            return parameters, amplitude, amplitude * overlap / target.square().sum((1, 2)).clamp_min(1e-30)

        optimizer = torch.optim.Adam([position], maximize=True)
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = 0.03 * (1 - step / steps)
            optimizer.zero_grad()
            with torch.enable_grad():
                evaluate_candidates()[2].sum().backward()
            optimizer.step()
            position.clamp_(0, 1)
        parameters, amplitude, explained_energy = evaluate_candidates()
        best_index = explained_energy.argmax(0, keepdim=True)
        self.kernel_parameters.copy_(parameters.take_along_dim(best_index[None], 1).view_as(self.kernel_parameters))
        self.amplitude.copy_(amplitude.take_along_dim(best_index, 0).view_as(self.amplitude))


def convert_to_gabor(layers: nn.Module, imaginary: bool, fit: bool) -> None:
    """Replace every convolution larger than 1x1 in `layers`. With `fit`, approximate its current weights."""
    for name, module in list(layers.named_modules()):
        if isinstance(module, nn.Conv2d) and module.kernel_size[0] > 1:
            is_square = all(len(set(pair)) == 1 for pair in (module.kernel_size, module.stride, module.padding))
            is_standard = type(module) is nn.Conv2d and module.dilation == (1, 1) and module.padding_mode == "zeros"
            if not (is_square and is_standard):
                raise UserError(f"model.gabor requires a square, undilated, zero-padded nn.Conv2d, not {module}.")
            gabor = GaborConv2d(module, imaginary)
            if fit:
                gabor.fit_kernels(module.weight)
            layers.set_submodule(name, gabor)


def list_gabor_layers(network: nn.Module) -> list[GaborConv2d]:
    return [module for module in network.modules() if isinstance(module, GaborConv2d)]
