import pytest
import torch
from support import check, rand


def fields(x, axis=0):
    shared = (x[0] * x[1]).exp()
    return torch.stack([shared * x[0], shared + x[1], x[2]], axis)


@pytest.mark.parametrize(
    ("fn", "stacks"),
    [
        (lambda x, y: fields(x), 1),
        (lambda x, y: (fields(x) + fields(y)) * y[0] - x / y[:1].exp() + y[0, 0], 1),
        (lambda x, y: fields(x, 1).sin() * y.transpose(0, 1), 1),
        (lambda x, y: (stack := fields(x), stack * y), 1),
        (lambda x, y: fields(x).add_(y).float() * x.float(), 1),
        (lambda x, y: fields(x)[None] * y, 1),
        (lambda x, y: fields(x, -1), 0),
        (lambda x, y: torch.stack([x[0] * 2, x[1] + y[1]]), 0),
    ],
)
def test_fields_that_share_work_are_stacked_once_at_the_end(fn, stacks):
    backend = check(fn, [rand(3, 6, 5, dtype=torch.float64, scale=0.5) for _ in "xy"])
    assert len(backend.calls("cat_in_place")) == stacks


def test_a_field_that_is_written_later_keeps_its_old_value():
    def fn(x):
        shared = x[0].exp()
        parts = [shared * 2, shared + 1]
        stack = torch.stack(parts)
        parts[0].zero_()
        return stack * 3, parts

    check(fn, (rand(3, 6, 5, grad=False),))


def test_training_is_left_to_inductor():
    assert "backward" in check(fields, (rand(3, 6, 5),), {}).reasons("fields")
