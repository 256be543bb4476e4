"""The equivalents of CUDA's kernels, given the arguments that PyTorch's layers give those kernels."""

import pytest
import torch
from autotune_kit._probe.torch.equivalents import cuda_equivalent
from torch import nn

pytestmark = pytest.mark.xdist_group("torch")


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_fused_cell(kind, has_bias):
    cell = (nn.LSTMCell if kind == "lstm" else nn.GRUCell)(3, 4, has_bias)
    x, hidden, memory = torch.randn(2, 3), torch.randn(2, 4), torch.randn(2, 4)
    given = {"input_gates": x @ cell.weight_ih.T, "hidden_gates": hidden @ cell.weight_hh.T, "cx": memory, "hx": hidden}
    given |= {"input_bias": cell.bias_ih, "hidden_bias": cell.bias_hh} if has_bias else {}
    expected = cell(x, (hidden, memory) if kind == "lstm" else hidden)
    torch.testing.assert_close(cuda_equivalent(f"_thnn_fused_{kind}_cell")(given), expected)


@pytest.mark.parametrize("lengths", [None, [5, 2]])
@pytest.mark.parametrize(("mode", "layer"), [(2, nn.LSTM(3, 4, 2, bidirectional=True)), (3, nn.GRU(3, 4, bias=False))])
def test_a_recurrent_layer(mode, layer, lengths):
    x, state = torch.randn(5, 2, 3), torch.zeros(len(layer.all_weights), 2, 4)
    x = nn.utils.rnn.pack_padded_sequence(x, lengths) if lengths else x
    given = {
        name: getattr(layer, name)
        for name in ("num_layers", "bidirectional", "batch_first", "hidden_size", "proj_size")
    }
    given |= {"weight": [x.view(-1, 1) for x in layer._flat_weights]}  # Autocast gives them so.
    given |= {"weight_stride0": len(layer.all_weights[0]), "mode": mode, "train": True}
    given |= {"input": x.data, "hx": state, "cx": state if mode == 2 else None}
    given["batch_sizes"] = x.batch_sizes.tolist() if lengths else []
    torch.testing.assert_close(cuda_equivalent("_cudnn_rnn")(given)[0], layer(x)[0].data)
