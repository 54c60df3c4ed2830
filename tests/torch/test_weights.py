import copy
import gc

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tilework as tw
from tilework.torch import stage

WIDTH = 256


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def network():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh()).eval()


def checker(module, **options):
    """Compares with a copy, since running the module itself could be taken for a write."""
    fast = torch.compile(module, backend="tilework", options=options)

    def check(rows=4):
        x = torch.randn(rows, WIDTH)
        assert_close(fast(x), copy.deepcopy(module)(x), rtol=1e-4, atol=1e-4)

    check()
    return check


def used_bytes():
    gc.collect()
    return tw.runtime.get_device().device_memory.usage.used_bytes


@pytest.fixture
def packings(monkeypatch):
    """A count of the times that a graph takes in its weights."""
    counted, bind = [], stage._Variant.bind
    monkeypatch.setattr(
        stage._Variant, "bind", lambda *given, **named: counted.append(1) or bind(*given, **named)
    )
    return counted


def step(module):
    for parameter in module.parameters():
        parameter.grad = torch.randn_like(parameter)
    torch.optim.Adam(module.parameters(), 0.01, fused=True).step()


UPDATES = [
    step,
    lambda module: module.load_state_dict(network().state_dict()),
    lambda module: module.load_state_dict(network().state_dict(), assign=True),
    lambda module: setattr(module[0].weight, "data", torch.randn(WIDTH, WIDTH) / 16),
    lambda module: module[0].weight.data.mul_(2),
    lambda module: module[0].weight.data[100, 7].add_(1),
    lambda module: module[1].running_var.data[77].mul_(9),
    lambda module: module[0].weight.detach().numpy()[50, 9:10].fill(3),
    lambda module: module.share_memory()[0].weight[30, 30].add_(1),
    lambda module: module.double().float()[0].bias.data.add_(1),
]


def test_every_kind_of_update_is_seen_and_compiles_nothing(programs, packings):
    module = network()
    check = checker(module)
    for update in UPDATES:
        update(module)
        check()
        check()
    assert (len(programs), len(packings)) == (1, 1 + len(UPDATES))


def test_memory_that_pytorch_does_not_own_is_watched_too():
    module = network()
    older = module[0].weight.detach().numpy()
    check = checker(module)
    older *= 2
    check()
    module[0].weight = nn.Parameter(torch.from_numpy(older.copy()))
    check()
    module[0].weight.data.neg_()
    check()
    module[0].weight[100, 7] += 1
    check()
    module[0].weight.data[101, 7] += 1
    torch.autograd.graph.increment_version(module[0].weight)
    check()


def test_weights_that_are_not_packed_cannot_be_stale():
    module = network()
    older = module[0].weight.detach().numpy()
    check = checker(module, pack_weights=False)
    older[100, 7] += 1
    check()


def test_weights_made_in_inference_mode_are_watched():
    with torch.inference_mode():
        module = network()
        check = checker(module)
        module[0].weight[100, 7] += 1
        check()


def test_a_write_that_one_graph_has_seen_is_not_hidden_from_another():
    module = network()
    check = checker(module)
    check(rows=1)
    module[0].weight.data[100, 7] += 1
    check(rows=1)
    check(rows=4)


def test_asking_for_a_weights_address_packs_nothing(packings):
    module = network()
    check = checker(module)
    module[0].weight.data_ptr()
    check()
    module[0].weight.data[100, 7] += 1
    check()
    assert len(packings) == 2


def test_repeated_false_alarms_stop_costing_checksums(monkeypatch):
    module = network()
    check, reviews, review = checker(module), [], stage.current_weights
    monkeypatch.setattr(stage, "_MOST_WASTED", 2 * module[0].weight.nbytes)
    monkeypatch.setattr(stage, "current_weights", lambda *x: reviews.append(1) or review(*x))
    for _ in range(5):
        module[0].weight.data_ptr()
        check()
    assert len(reviews) == 2
    module[0].weight.data.mul_(2)
    check()


def test_modules_that_share_a_graph_each_pack_once(programs, packings):
    checks = [checker(network()) for _ in range(10)]
    for check in checks * 2:
        check()
    assert (len(programs), len(packings)) == (1, 10)


def test_a_weight_is_not_packed_while_it_keeps_changing(packings, monkeypatch):
    monkeypatch.setattr(stage, "_UNPACKED_CALLS", 25)
    module = network()
    check = checker(module)
    for _ in range(30):
        module[1].running_mean.add_(0.1)
        check()
    assert (count := len(packings)) < 12
    for _ in range(10):
        check()
    assert len(packings) == count + 1


def test_graphs_share_one_packed_copy_which_dies_with_the_module():
    module, nbytes = nn.Linear(1024, 1024), 4 << 20
    start = used_bytes()
    fast = torch.compile(module, backend="tilework", dynamic=False)
    for rows in 2, 3, 4:
        fast(torch.ones(rows, 1024))
        module.weight.mul_(2 if rows == 2 else 1)
    assert used_bytes() - start < 1.5 * nbytes
    del module, fast
    assert used_bytes() - start < 0.5 * nbytes


def test_a_buffer_that_the_module_writes_is_written():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total += x
            return self.total * 2

    module = Counter()
    fast = torch.compile(module, backend="tilework")
    assert [fast(torch.ones(3))[0].item() for _ in range(3)] == [2, 4, 6]
    assert module.total.tolist() == [3, 3, 3]
