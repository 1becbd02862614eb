import pytest
import torch

from support import assert_lowered, assert_padded

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def traced():
    torch.manual_seed(0)
    with torch._dynamo.config.patch(allow_rnn=True):
        yield


@pytest.mark.parametrize(("check", "bias"), [(assert_lowered, False), (assert_padded, True)])
@torch.no_grad()
def test_an_lstm_in_both_directions(check, bias):
    model = torch.nn.LSTM(6, 10, 2, bias=bias, batch_first=True, bidirectional=True)
    check(lambda x: model(x), torch.randn(3, 13, 6))


def test_a_layer_that_is_trained_stays_in_aten():
    model = torch.nn.LSTM(6, 10)
    with pytest.raises(Exception, match="keeps a workspace for its backward"):
        torch.compile(model, backend="disc", options={"fallback": False})(torch.randn(4, 2, 6))
