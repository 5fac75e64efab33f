"""Compare the CPU-optimized convolutions with `nn.Conv2d`, in fp32 to allow tight tolerances."""

import copy
import pickle

import pytest
import torch
from torch import nn

from reid_dist.config.schema import ModelConfig
from reid_dist.inference.cpu_convolutions import convert_small_map_convolutions, prepack_mkldnn_convolutions
from reid_dist.inference.folding import fuse_modules
from reid_dist.models.network import ReidNetwork


@pytest.mark.parametrize("shape", [(16, 8, 4), (17, 3, 1), (16, 1, 3), (2, 8, 4), (16, 4, 8)], ids=str)
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"stride": 2}, {"groups": 2}, {"padding": 2}])
def test_small_map_convolution_matches_conv2d_outputs_and_gradients(shape, options):
    torch.manual_seed(0)
    reference = nn.Conv2d(256, 6, 3, **{"padding": 1} | options)
    convert_small_map_convolutions(converted := copy.deepcopy(reference))
    inputs = torch.randn(shape[0], 256, *shape[1:], requires_grad=True)
    with torch.profiler.profile() as profile:
        converted(inputs)
    expects_conv3d = shape[0] >= 16 and shape[2] <= 4 and options.keys() <= {"bias"}
    assert ("aten::conv3d" in {event.name for event in profile.events()}) == expects_conv3d
    results = [
        (outputs := layer(inputs), *torch.autograd.grad(outputs.sin().sum(), [inputs, layer.weight]))
        for layer in (converted, reference)
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert converted.state_dict().keys() == reference.state_dict().keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_settings",
    [
        {"backbone": "resnet10t"},
        {"backbone": "resnet14t", "name": "gabor_resnet", "gabor": "stage1"},
        {"backbone": "resnet10t", "channel_attention": "block"},
        {"backbone": "osnet_ain_x0_25"},
        {"backbone": "resnetblur18", "name": "resnet"},
        {"backbone": "seresnext26d_32x4d", "name": "resnet"},
    ],
    ids=str,
)
def test_prepacked_convolutions_preserve_features_across_batch_sizes_and_pickling(model_settings):
    torch.manual_seed(0)
    network = ReidNetwork(ModelConfig(**model_settings).architecture, (64, 32))
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):  # a zero-initialized weight would mask the preceding convolution
            nn.init.uniform_(layer.weight, 0.5, 1.5)
            nn.init.normal_(layer.bias, std=0.1)
    images = torch.randint(256, (3, 64, 32, 3), dtype=torch.uint8)
    expected = fuse_modules(network)(images)
    prepack_mkldnn_convolutions(converted := fuse_modules(network))
    unpacked_layer_names = [name for name, layer in converted.named_modules() if isinstance(layer, nn.Conv2d)]
    assert unpacked_layer_names == []
    for batch_size in 1, 3:
        torch.testing.assert_close(converted(images[:batch_size]), expected[:batch_size], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(pickle.loads(pickle.dumps(converted))(images), expected, atol=1e-4, rtol=1e-4)
