from dataclasses import replace

import numpy as np
import pytest
from support.graphcast.weather import CHECKPOINT, GOLDEN, TASK, build

from meshfuse.graphcast import Checkpoint, InputError

STORED = dict(np.load(GOLDEN / "checkpoint.npz"))
WEIGHT = "params:mesh_gnn/~_networks_builder/processor_edges_2_mesh_mlp/~/linear_0:w"


def test_a_model_writes_back_their_file_with_any_extra_weights(tmp_path):
    original = STORED | {"params:unread:w": np.arange(5, dtype=np.float32)}
    np.savez(tmp_path / "in.npz", **original)
    build(checkpoint=Checkpoint.load(tmp_path / "in.npz"))[0].checkpoint().save(tmp_path / "out")
    written = dict(np.load(tmp_path / "out"))
    assert written.keys() == original.keys()
    for key, array in original.items():
        np.testing.assert_array_equal(written[key], array, strict=True)


def test_a_model_from_scratch_has_every_array_of_theirs():
    model = build(checkpoint=Checkpoint(CHECKPOINT.architecture, TASK))[0]
    shapes = {key: np.shape(value) for key, value in model.checkpoint().to_arrays().items()}
    assert shapes == {key: array.shape for key, array in STORED.items()}


def test_lists_are_ordered_by_number(tmp_path):
    task = replace(TASK, levels=range(12, 0, -1), forcings=[], history=3, step_hours=12)
    replace(CHECKPOINT, task=task).save(tmp_path / "c.npz")
    assert Checkpoint.load(tmp_path / "c.npz").task == task


@pytest.mark.parametrize("change", [{"multimesh": False}, {"norm": "rms"}])
def test_a_model_that_theirs_cannot_run_hides_its_weights_from_their_loader(change, tmp_path):
    architecture = replace(CHECKPOINT.architecture, **change)
    replace(CHECKPOINT, architecture=architecture).save(tmp_path / "c.npz")
    assert not any(key.startswith("params") for key in np.load(tmp_path / "c.npz"))
    loaded = Checkpoint.load(tmp_path / "c.npz")
    assert (loaded.architecture, loaded.weights.keys()) == (architecture, CHECKPOINT.weights.keys())


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({WEIGHT: None}, "lacks 1 weights: .*processor_edges_2"),
        ({WEIGHT: np.zeros((95, 32), np.float32)}, r"\(95, 32\).*\(96, 32\)"),
        ({WEIGHT: np.full((96, 32), np.nan, np.float32)}, "finite"),
        ({"model_config:latent_size": None}, "lacks model_config:latent_size"),
        ({"model_config:latent_size": "wide"}, "must be one int, got 'wide'"),
        ({"model_config:gnn_msg_steps": 10**9}, "depth must be"),
        ({"task_config:input_duration": "soon"}, "'soon'"),
        ({"description": np.array([{}], object)}, "allow_pickle"),
        ({"meshfuse:version": 2}, "newer meshfuse"),
    ],
)
def test_a_bad_checkpoint_is_named(change, named, tmp_path):
    np.savez(tmp_path / "c.npz", **{k: v for k, v in (STORED | change).items() if v is not None})
    with pytest.raises(InputError, match=named):
        build(checkpoint=Checkpoint.load(tmp_path / "c.npz"))


def test_a_truncated_checkpoint_is_named(tmp_path):
    (tmp_path / "c.npz").write_bytes((GOLDEN / "checkpoint.npz").read_bytes()[:-100])
    with pytest.raises(InputError, match=r"cannot read .*c\.npz"):
        Checkpoint.load(tmp_path / "c.npz")


def test_the_keys_of_version_one_open_whole():
    """formats/checkpoint-1.npz sets every `meshfuse:` key. Never write it again."""
    path = GOLDEN.with_name("formats") / "checkpoint-1.npz"
    checkpoint, stored = Checkpoint.load(path), dict(np.load(path))
    assert (checkpoint.architecture.multimesh, checkpoint.architecture.norm) == (False, "rms")
    assert (checkpoint.task.step_hours, checkpoint.task.predict) == (12, "state")
    np.testing.assert_equal(checkpoint.to_arrays(), stored)
