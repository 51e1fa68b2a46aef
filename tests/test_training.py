"""Several optimizer steps on real images follow the dense reference."""

import pytest
import torch
from sklearn.datasets import load_digits

import fastloss
from support import reference


@pytest.mark.parametrize("name", ["softmax", "lsoftmax", "sphereface", "cosface", "arcface"])
def test_the_loss_curve_is_the_references(backend, name):
    digits, curves = load_digits(), []
    images, labels = torch.tensor(digits.data[:192] / 16).float(), torch.tensor(digits.target[:192])
    for library, device in ((fastloss, backend.device), (reference, "cpu")):
        torch.manual_seed(0)
        network, W = torch.nn.Linear(64, 16).to(device), torch.randn(10, 16).to(device).requires_grad_()
        optimizer, curve = torch.optim.SGD([*network.parameters(), W], 0.003, 0.9), []
        for inputs, targets in zip(images.split(32), labels.split(32), strict=True):
            curve.append(getattr(library, name)(network(inputs.to(device)), W, targets.to(device)))
            optimizer.zero_grad()
            curve[-1].backward()
            optimizer.step()
        curves.append(torch.stack(curve).cpu())
    torch.testing.assert_close(*curves, rtol=1e-4, atol=0)
