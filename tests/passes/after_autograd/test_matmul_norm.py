"""A linear computes the norm after it. Its one kernel is tested in `kernels/test_panel.py`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_same, check, compile_for_real, index, rand
from torch import nn
from torch.utils.checkpoint import checkpoint

from meshfuse.kernels.runtime import launch, limits
from meshfuse.passes import profit

pytestmark = pytest.mark.skipif(
    not (limits.interpreting() or launch.has_gluon()), reason="needs Gluon and a Hopper GPU"
)

ROWS, WIDTH, HALF = 333, 40, torch.float16


@pytest.fixture(autouse=True)
def any_size(monkeypatch, separate_layers):
    monkeypatch.setattr(profit, "MATMUL_NORM_WIDTHS", range(8, 1025, 8))
    monkeypatch.setattr(profit, "MATMUL_NORM_MIN_ELEMENTS", 0)
    if launch.has_gluon():
        from meshfuse.kernels.matmul import panel

        monkeypatch.setattr(panel, "MIN_TILES", 0)
        monkeypatch.setattr(panel, "MIN_WIDTH", 0)


class Update(nn.Module):
    def __init__(self, norm=nn.LayerNorm, bias=True):
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH, bias)
        self.norm = norm(WIDTH)
        for parameter in self.norm.parameters():
            nn.init.normal_(parameter)

    def unnormed(self, x):
        return self.last(F.silu(self.first(x)))

    def forward(self, x):
        return x + self.norm(self.unnormed(x))


def written(backend):
    """The names of the outputs of each call."""
    names = "out", "copy", "sums", "statistics", "pre"
    return [
        {name for name, value in zip(names, call.meta["val"], strict=True) if value is not None}
        for call in backend.calls("matmul_norm")
    ]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("batch", "dynamic"), [((), False), ((2,), True)])
def test_the_linears_result_is_written_only_for_backward(batch, dynamic, training):
    x = rand(*batch, ROWS, WIDTH, dtype=HALF, grad=training)
    backend = check(Update().to(DEVICE, HALF).requires_grad_(training), [x], dynamic=dynamic)
    assert written(backend) == [{"out", "statistics", "pre"} if training else {"out"}]
    assert not backend.calls("norm_forward")


@pytest.mark.parametrize("norm", [nn.RMSNorm, partial(nn.LayerNorm, elementwise_affine=False)])
def test_other_norms_after_a_linear_without_a_bias(norm):
    backend = check(Update(norm, bias=False).to(DEVICE, HALF), [rand(ROWS, WIDTH, dtype=HALF)])
    assert backend.calls("matmul_norm")


def test_autocast_gets_a_copy_for_the_next_layer():
    model, context = nn.Sequential(Update(), Update()), partial(torch.autocast, DEVICE, HALF)
    arguments = [rand(ROWS, WIDTH, grad=False)]
    backend = check(model.to(DEVICE).requires_grad_(False), arguments, context=context, eps=1e-3)
    assert written(backend) == [{"out", "copy"}, {"out"}]
    assert not check(model.requires_grad_(), arguments, context=context, eps=1e-3).calls(
        "matmul_norm"
    )


class Checkpointed(Update):
    def forward(self, x):
        return checkpoint(lambda x: Update.forward(self, x).sin(), x, use_reentrant=False)


def test_a_checkpointed_region_writes_it_only_when_it_is_computed_again():
    backend = check(Checkpointed().to(DEVICE, HALF), [rand(ROWS, WIDTH, dtype=HALF)])
    assert ["pre" in names for names in written(backend)] == [False, True]


class Read(Update):
    def __init__(self, use):
        super().__init__()
        self.use = use

    def forward(self, x):
        return self.use(self.unnormed(x), self.norm)


@pytest.mark.parametrize(
    ("use", "is_taken"),
    [
        (lambda y, norm: (norm(y), y), True),
        (lambda y, norm: (y.sin(), norm(y)), False),
        (lambda y, norm: y + norm(y), False),
        (lambda y, norm: F.layer_norm(y.view(-1, WIDTH // 2), [WIDTH // 2]), False),
    ],
    ids=["returned", "read first", "its own residual", "other rows"],
)
def test_other_uses_of_the_linears_result(use, is_taken):
    backend = check(Read(use).to(DEVICE, HALF), [rand(2, ROWS, WIDTH, dtype=HALF)])
    assert bool(backend.calls("matmul_norm")) == is_taken


def test_it_is_a_step_of_a_range(monkeypatch):
    monkeypatch.setattr(profit, "RANGE_BYTES", 128 * WIDTH * 2)
    monkeypatch.setattr(profit, "RANGE_MIN_BYTES_WITH_COPY", 0)

    class Summed(nn.Sequential):
        def forward(self, e, receivers):
            return e.new_zeros(9, WIDTH).index_add(0, receivers, super().forward(e))

    model = Summed(Update(), Update()).to(DEVICE, HALF).requires_grad_(False)
    backend = check(model, [rand(830, WIDTH, dtype=HALF, grad=False), index(9, 830)])
    [call] = backend.calls("sum_in_ranges")
    assert call.args[3].count("matmul_norm") == 1


def test_through_inductor():
    assert_same(Update().to(DEVICE, HALF), [rand(2, ROWS, WIDTH, dtype=HALF)], compile_for_real)
