import pytest
import torch
from torch import nn

from peerward.core.blocks import weighted_sum
from peerward.core.buffers import blank
from peerward.core.refusal import Refused
from peerward.core.state import Schema, State
from peerward.net.codec import Codec
from peerward.net.messages import NetworkOptions

CPU = torch.device("cpu")


def test_batch_norm_means_mix_and_counters_stay_whole():
    a, b = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    a.num_batches_tracked.fill_(3), b.num_batches_tracked.fill_(4), b.running_mean.fill_(2)
    schema = Schema(a)
    mine, theirs = schema.read(a), schema.read(b)
    assert schema.size == 8
    schema.load(b, weighted_sum([mine.vector, theirs.vector], [0.5, 0.5]), mine.extras)
    assert b.running_mean.tolist() == [1, 1]
    assert b.num_batches_tracked.dtype == torch.int64 and b.num_batches_tracked == 3


def mixed_model(seed):
    torch.manual_seed(seed)
    model = nn.Module()
    model.brain = nn.Parameter(torch.randn(3).bfloat16())
    model.half_ = nn.Parameter(torch.randn(5).half())
    model.scalar = nn.Parameter(torch.randn(()))
    model.register_buffer("flags", torch.rand(7) < 0.5)
    model.register_buffer("count", torch.tensor(2**40 + seed))
    return model


def test_mixed_dtypes_arrive_bit_for_bit_and_are_summed_in_fp32():
    sender, receiver = mixed_model(1), mixed_model(2)
    codec = Codec(Schema(sender), NetworkOptions(), CPU)
    state = codec.decode(codec.encode(codec.schema.read(sender)).clone())
    assert codec.size == 3 * 2 + 5 * 2 + 4 + 7 + 8
    assert state.vector.dtype == torch.float32
    codec.schema.load(receiver, state.vector, state.extras)
    for name, tensor in sender.state_dict().items():
        assert receiver.state_dict()[name].dtype == tensor.dtype
        assert torch.equal(receiver.state_dict()[name], tensor)


def test_frozen_weights_stay_home_and_a_tie_counts_once():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5, bias=False))
    model[2].weight = model[0].weight
    model[1].requires_grad_(False)
    schema = Schema(model)
    assert schema.size == 20
    schema.load(model, torch.arange(20.0))
    assert model[2].weight is model[0].weight and model[2].weight[4, 3] == 19


@pytest.mark.parametrize(
    ("index", "value", "reason"),
    [(0, "nan", "non-finite"), (1, "-inf", "non-finite"), (0, 1e30, "limit"), (7, -1, "variance")],
)
def test_poisonous_values_are_refused_with_a_reason(index, value, reason):
    model = nn.BatchNorm1d(2)
    codec = Codec(Schema(model), NetworkOptions(), CPU)
    state = codec.schema.read(model)
    state.vector[index] = float(value)
    with pytest.raises(Refused, match=reason):
        codec.decode(codec.encode(state))


def test_bf16_halves_the_payload_and_rounds_to_nearest():
    model = nn.Linear(50, 2)
    codec = Codec(Schema(model), NetworkOptions(wire="bf16"), CPU)
    state = codec.schema.read(model)
    assert codec.size == 2 * 102
    assert torch.equal(codec.decode(codec.encode(state)).vector, state.vector.bfloat16().float())


def test_decoder_fuzz_gives_a_safe_state_or_a_refusal():
    model, rng = mixed_model(0), torch.Generator().manual_seed(0)
    codec = Codec(Schema(model), NetworkOptions(), CPU)
    outcomes = set()
    for _ in range(3000):
        payload = codec.encode(codec.schema.read(model)).clone()
        places = torch.randint(len(payload), (3,), generator=rng)
        payload[places] = torch.randint(256, (3,), generator=rng).byte()
        try:
            state = codec.decode(payload[: None if places[0] else int(places[1])])
        except Refused as refusal:
            outcomes.add(refusal.reason)
        else:
            assert isinstance(state, State) and state.vector.abs().max() <= 1e6
            outcomes.add("state")
    assert outcomes == {"state", "values", "shape"}


def test_a_large_vector_is_used_again_only_once_nothing_refers_to_it():
    def large():
        return blank(1 << 23, torch.float32, CPU)

    first = large().fill_(1)
    place, part = first.data_ptr(), first[:4].numpy()
    del first
    second = large().fill_(2)
    assert second.data_ptr() != place and part.tolist() == [1] * 4
    del part
    assert large().data_ptr() == place
