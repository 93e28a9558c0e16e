"""Offline datasets: formats, valid rows, the held-out split, and reopening a checkpoint's file."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from bead import draw_bead
from pytest import approx

import acbvae
from acbvae_kit.data import dataset, npz, sources
from acbvae_kit.errors import UserError
from train import train

ROWS = np.random.default_rng(0).normal(size=(60, 17))
VECTORS = dict(obs=ROWS, action=ROWS[:, :2], next_obs=ROWS + 1)
MASKS = np.array([draw_bead(x % 8, 1) for x in range(61)])
IMAGES = dict(obs=MASKS[:-1], action=ROWS[:, :2], next_obs=MASKS[1:])
SMALL = dict(data="data.npz", steps=32, num_envs=4, rollout=8, hidden=16)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load_arrays(arrays):
    np.savez("data.npz", **{key: x for key, x in arrays.items() if x is not None})
    return dataset.load_dataset("data.npz")


def train_on(arrays, **settings):
    np.savez("data.npz", **arrays)
    return train(**SMALL | ({"channels": 4} if arrays["obs"].ndim > 2 else {}) | settings)


def transform_observations(arrays, transform):
    return arrays | {key: transform(arrays[key]) for key in ("obs", "next_obs")}


def create_linear_arrays(row_count=2000):
    rng = np.random.default_rng(0)
    obs, action = rng.normal(size=(row_count, 3)), rng.uniform(-1, 1, (row_count, 2))
    return {"obs": obs, "action": action, "next_obs": obs + np.pad(action, ((0, 0), (0, 1)))}


def create_episodes(length=25):
    """Return 40 episodes with true final observations. Element 0 is a clock, and element 1 the episode number."""
    episode, t = np.divmod(np.arange(40 * length), length)
    obs, next_obs = (np.stack([0.1 * clock, episode / 40], axis=1) for clock in (t, t + 1))
    return dict(obs=obs, action=np.cos(np.arange(len(t)))[:, None], next_obs=next_obs), t == length - 1


# ---------------------------------------------------------------------------------------------
# Formats


def test_dataset_trains_and_traverses_without_an_environment(cli):
    arrays = create_linear_arrays()
    np.savez_compressed("data.npz", **arrays, factors=arrays["obs"])
    cli("train --data data.npz --steps 40000 --epochs 1 --minibatch 128")
    Path("data.npz").rename("moved.npz")
    assert "--data" in cli("traverse ckpt.pt", fails=True)
    cli("traverse ckpt.pt --data moved.npz")
    results = json.loads(Path("ckpt_traverse/results.json").read_text())
    assert results["prediction_error"]["model"] < 0.1 * results["prediction_error"]["shuffled_actions"]
    assert min(np.diagonal(results["dci"]["correlation"])[:2]) > 0.9


@pytest.mark.parametrize("action", [np.arange(60) % 3, np.arange(120).reshape(60, 2) % 3 - 1, np.arange(60) % 2 == 0])
def test_images_with_discrete_actions(action):
    images = np.random.default_rng(0).integers(256, size=(61, 20, 24), dtype=np.uint8)
    agent = train_on(dict(obs=images[:-1], action=action, next_obs=images[1:]))
    assert agent.predict(images[:-1], action).shape == (60, 20, 24)


def test_masks_train_like_bright_images():
    expected = train_on(transform_observations(IMAGES, lambda x: 255 * x)).predict(255 * MASKS[:-1], ROWS[:, :2]) / 255
    for dtype in (np.uint8, bool, np.float32):
        agent = train_on(transform_observations(IMAGES, lambda x, dtype=dtype: x.astype(dtype)))
        assert agent.predict(MASKS[:-1], ROWS[:, :2]) == approx(expected, abs=1e-4)


def test_large_offset_keeps_precision():
    expected = train_on(VECTORS).predict(ROWS, ROWS[:, :2])
    agent = train_on(transform_observations(VECTORS, lambda x: x + 1e9))
    assert agent.predict(ROWS + 1e9, ROWS[:, :2]) - 1e9 == approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "arrays",
    [
        {key: x.reshape(3, 20, -1) for key, x in VECTORS.items()},
        {key: x.astype(">f8") for key, x in VECTORS.items()},
        dict(zip(["observations", "actions", "next_observations"], VECTORS.values(), strict=True)),
    ],
)
def test_equivalent_layouts_load_the_same_rows(arrays):
    rows = load_arrays(arrays)
    assert rows.valid.all()
    for key, x in VECTORS.items():
        assert torch.equal(torch.from_numpy(getattr(rows, key)), torch.from_numpy(x))


@pytest.mark.parametrize("dtype", [int, bool, float])
def test_one_hot_action_is_the_action_vector(dtype):
    one_hot = np.eye(4, dtype=dtype)[np.arange(60) % 4]
    assert train_on(VECTORS | {"action": one_hot}).action_codec.to_vector(one_hot).tolist() == one_hot.tolist()


def test_table_with_a_scale_per_column_is_a_vector():
    noise = np.random.default_rng(0).random((61, 16, 16))
    for frames, expected in ((noise * np.logspace(-1, 3, 16), "vector data"), (MASKS + 0.05 * noise, "image data")):
        assert load_arrays(IMAGES | dict(obs=frames[:-1], next_obs=frames[1:])).inspect()[0] == expected


def test_three_channels_and_three_actions_are_not_an_episode():
    arrays = transform_observations(IMAGES, lambda x: x[:, None].repeat(3, 1)) | {"action": ROWS[:, :3]}
    assert load_arrays(arrays).obs.shape == (60, 3, 16, 16)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (VECTORS | {"action": None, "moves": np.zeros(60)}, "but has: obs, next_obs, moves"),
        (VECTORS | {"action": np.zeros(7)}, "60 rows of obs but 7 of action"),
        (VECTORS | {"next_obs": np.zeros((60, 4))}, "next_obs has (60, 4)"),
        (VECTORS | {"obs": np.where(np.arange(60) == 12, np.nan, 0)}, "NaN or infinity in row 12"),
        (VECTORS | {"action": np.array(["left"] * 60)}, "array of numbers"),
        (VECTORS | {"action": np.array([{}] * 60)}, "object array"),
        (VECTORS | {"action": np.arange(60) * 10**6}, "past the limit"),
        (VECTORS | {"next_obs": ROWS + 100}, "Scale them alike"),
        (VECTORS | {"terminals": np.zeros((60, 2))}, "one value per transition"),
        ({key: x[:1] for key, x in VECTORS.items()}, "at least 2"),
        (IMAGES | {"obs": 255 * MASKS[:-1]}, "0 to 255 but next_obs from 0 to 1"),
        (IMAGES | {"obs": 2.0 * MASKS[:-1] - 1}, "-1 to 1 but next_obs from 0 to 1"),
        (transform_observations(IMAGES, lambda x: 0.0 * x), "nothing to learn"),
        (transform_observations(IMAGES, lambda x: np.stack([x, x, x], 1)[..., None]), "read as a vector"),
        (
            transform_observations(VECTORS, lambda x: x.reshape(3, 20, 17)) | {"action": np.ones((3, 20), int)},
            "an episode or a transition",
        ),
    ],
)
def test_malformed_dataset_is_rejected(cli, arrays, message):
    np.savez("data.npz", **{key: x for key, x in arrays.items() if x is not None})
    assert message in cli("train --data data.npz", fails=True)
    assert not Path("ckpt.pt").exists()


def test_file_over_the_size_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(npz, "MAX_BYTES", 1000)
    with pytest.raises(UserError, match="past the limit"):
        load_arrays(VECTORS)


def test_memory_error_is_not_reported_as_corruption(monkeypatch):
    def raise_memory_error(*_, **__):
        raise MemoryError

    monkeypatch.setattr(np.lib.format, "read_array", raise_memory_error)
    with pytest.raises(UserError, match="not enough free memory"):
        load_arrays(VECTORS)


# ---------------------------------------------------------------------------------------------
# Valid rows


@pytest.mark.parametrize("row_count", [2, 1001, 2500])
def test_done_marks_rows_that_do_not_continue(row_count):
    obs = np.arange(row_count) % 7
    rows = load_arrays(dict(obs=obs, action=obs, next_obs=obs + 1))
    assert np.array_equal(rows.done, (obs == 6) | (np.arange(row_count) == row_count - 1))


@pytest.mark.parametrize(
    "name", ["terminals", "timeouts", "dones", "truncated", "terminations", "is_first", "episode_id"]
)
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_resets_are_invalid_and_true_final_observations_are_valid(name, is_shuffled):
    arrays, is_end = create_episodes()
    flags = {"is_first": np.roll(is_end, 1), "episode_id": is_end.cumsum() - is_end}.get(name, is_end[:, None] * 1.0)
    is_shuffled &= name not in ("is_first", "episode_id")  # these two mark the ends only of ordered rows
    order = np.random.default_rng(0).permutation(1000) if is_shuffled else np.arange(1000)
    arrays = arrays | {name: flags}
    assert load_arrays({key: x[order] for key, x in arrays.items()}).valid.all()
    arrays["next_obs"] = np.vstack([arrays["obs"][1:], [[0, 1]]])
    assert np.array_equal(load_arrays({key: x[order] for key, x in arrays.items()}).valid, ~is_end[order])


def test_reset_recorded_after_the_final_observation_is_invalid():
    """Gymnasium's vector environments do this by default."""
    arrays, is_reset = create_episodes()
    rows = load_arrays(arrays | {"next_obs": np.roll(arrays["obs"], -1, 0), "terminated": np.roll(is_reset, -1)})
    assert np.array_equal(rows.valid, ~is_reset)


def test_model_does_not_learn_resets():
    arrays, is_end = create_episodes(length=5)
    arrays |= {"next_obs": np.roll(arrays["obs"], -1, 0), "timeouts": is_end}
    agent = train_on(arrays, steps=19200, num_envs=8, epochs=1, lr=0.01)
    assert agent.predict(arrays["obs"][is_end], arrays["action"][is_end])[:, 0].mean() == approx(0.5, abs=0.1)


@pytest.mark.parametrize(("key", "value"), [("obs", 1e9), ("next_obs", -1e4), ("action", 1e9)])
def test_outlier_rows_are_invalid(key, value):
    arrays = create_linear_arrays()
    arrays[key][::125, 1] = value
    with pytest.warns(UserWarning, match="Element 1 .* outlier") as caught:
        rows = load_arrays(arrays)
    assert len(caught) == 1 and np.flatnonzero(~rows.valid).tolist() == list(range(0, 2000, 125))
    _, observations, actions = rows.inspect()
    assert np.abs([*observations["seen"], *actions["high"]]).max() < 6 and "origin" not in observations
    assert sum(len(part.obs) for part in rows.split()) == 2000 - 16


def test_rare_flag_is_valid():
    flag = np.arange(2000)[:, None] % 500 == 7
    assert load_arrays(transform_observations(create_linear_arrays(), lambda x: np.hstack([x, flag]))).valid.all()


# ---------------------------------------------------------------------------------------------
# The held-out split


@pytest.mark.parametrize("layout", ["gaps", "flags", "noisy flags", "shuffled ids"])
def test_split_holds_out_whole_episodes(layout):
    arrays, is_end = create_episodes()
    arrays |= {"terminals": is_end} if "flags" in layout else {}
    if layout == "noisy flags":  # no row continues exactly from another
        arrays["next_obs"] += [1e-3, 0]
    if layout == "shuffled ids":
        order = np.random.default_rng(0).permutation(1000)
        arrays = {key: x[order] for key, x in (arrays | {"episode_ids": 7 * (np.arange(1000) // 25)}).items()}
    training, held_out = load_arrays(arrays).split()
    assert (len(training.obs), len(held_out.obs)) == (900, 100)
    assert not set(training.obs[:, 1]) & set(held_out.obs[:, 1])
    for part in (training, held_out):
        assert part.done[-1] and (part.next_obs[:-1] == part.obs[1:])[~part.done[:-1]].all()


def test_split_of_one_episode_holds_out_its_end():
    training, held_out = load_arrays(dict(obs=np.arange(100), action=np.ones(100), next_obs=np.arange(1, 101))).split()
    assert training.obs.tolist() == list(range(90)) and held_out.obs.tolist() == list(range(90, 100))


def test_training_never_samples_held_out_rows(monkeypatch):
    sample, sampled = dataset.TransitionDataset.sample, set()

    def record_sample(*arguments):
        sampled.update((rows := sample(*arguments)).obs[:, 0])
        return rows

    monkeypatch.setattr(dataset.TransitionDataset, "sample", record_sample)
    held_out = sources.reopen_source(train_on(VECTORS, steps=640), held_out=True)
    assert len(held_out.obs) == 6 and sampled == set(ROWS[:, 0]) - set(held_out.obs[:, 0])


# ---------------------------------------------------------------------------------------------
# Reopening


def test_changed_file_is_rejected_unless_the_user_names_it():
    agent = train_on(VECTORS)
    np.savez_compressed("copy.npz", **VECTORS, factors=ROWS)
    assert len(sources.reopen_source(agent, data="copy.npz", held_out=True).obs) == 6  # the same transitions
    np.savez("data.npz", **VECTORS | {"next_obs": ROWS - 1})
    for held_out in (False, True):
        with pytest.raises(UserError, match=r"has changed.*--data"):
            sources.reopen_source(agent, held_out=held_out)
    assert len(sources.reopen_source(agent, data="data.npz", held_out=True).obs) == 60
    assert len(sources.reopen_source(agent, data="data.npz").obs) == 54


def test_file_in_other_units_is_rejected():
    agent = train_on(transform_observations(IMAGES, lambda x: 255 * x))
    np.savez("masks.npz", **IMAGES)
    with pytest.raises(UserError, match="0 to 1, but training's from 0 to 255"):
        sources.reopen_source(agent, data="masks.npz")


@pytest.mark.parametrize(("dtype", "old_space"), [(np.uint8, dict(high=255)), (bool, dict(high=1, dtype="int8"))])
def test_checkpoint_without_observed_range_resumes(dtype, old_space):
    train_on(transform_observations(IMAGES, lambda x: x.astype(dtype)), out="ckpt.pt")
    saved = torch.load("ckpt.pt")
    space = {key: x for key, x in saved["observation_space"].items() if key not in ("seen", "pixels")} | old_space
    torch.save({key: x for key, x in saved.items() if key != "fingerprint"} | {"observation_space": space}, "ckpt.pt")
    train(out="ckpt.pt", resume=True, steps=64)
    assert acbvae.load("ckpt.pt").preprocessor.high == old_space["high"]


def test_network_path_from_a_checkpoint_is_not_opened(monkeypatch):
    agent, opened = train_on(VECTORS), []
    monkeypatch.setattr(dataset, "load_dataset", opened.append)
    for prefix in (r"\\host", "//host", r"/\host", r"\\?\UNC\host", r"\??\UNC\host", "/x/../net/host", "smb://host"):
        agent.settings.data = prefix + "/share/data.npz"
        with pytest.raises(UserError, match="network share"):
            sources.reopen_source(agent)
    assert not opened
