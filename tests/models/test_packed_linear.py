import torch
from torch import nn
from torch.nn.functional import linear

from mmtlab.models.ops.packed_linear import PackedLinear, pack_linear_layers


def test_packed_layer_follows_its_weight_and_keeps_input_gradients():
    torch.manual_seed(0)
    model = pack_linear_layers(nn.Sequential(nn.Linear(8, 5)).requires_grad_(False))
    layer, inputs = model[0], torch.randn(2, 3, 8, requires_grad=True)
    assert type(layer) is PackedLinear
    for _ in range(2):
        with torch.inference_mode():
            torch.testing.assert_close(model(inputs), linear(inputs, layer.weight, layer.bias))
        model.load_state_dict(nn.Sequential(nn.Linear(8, 5)).state_dict())
    model(inputs).sum().backward()
    torch.testing.assert_close(inputs.grad, layer.weight.sum(0).expand_as(inputs))
