"""The output directory of traverse.py and govern.py never loses a user's file or an earlier result."""

import errno
import json
import re
import signal
import tempfile
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, TINY
from PIL import Image

import acbvae
import govern
from acbvae_kit.data.output_directory import FIGURE_PATTERNS, OutputDirectory
from acbvae_kit.errors import UserError
from acbvae_kit.steering import schedules, search

TRAIN, GOVERN = f"train --env toy:Point-v0 {TINY}", "govern ckpt.pt --env toy:Point-v0"
pytestmark = pytest.mark.usefixtures("cli")


def read_outputs():
    """Return the content of every file under out/ except the manifest, by relative path."""
    paths = (path for path in Path("out").rglob("[!.]*") if path.is_file())
    return {path.relative_to("out").as_posix(): path.read_bytes() for path in paths}


def publish_figures(command, checkpoint, *names, **inputs):
    """Simulate a command. Each figure's content is the name of its checkpoint."""
    Path(checkpoint).write_text(checkpoint)
    directory = OutputDirectory("out", command, checkpoint, inputs)
    directory.publish(dict.fromkeys(names, checkpoint.encode()), {"n": len(names)})


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("traverse", "index.html"),
        ("traverse", "Effects.PNG"),
        ("traverse", "results.json"),
        ("govern", "results.json"),
        ("govern", "results_set.json"),
        ("govern", "compare.gif"),
    ],
)
def test_conflicting_user_file_is_rejected_at_construction(command, name):
    Path("out").mkdir()
    Path("out", name).write_text("{}")
    with pytest.raises(UserError, match=f"{name} was not written by {command}.py"):
        OutputDirectory("out", command, None, {"set": []} if command == "govern" else {})
    assert read_outputs() == {name: b"{}"}


def test_edited_output_and_output_of_another_command_are_protected():
    publish_figures("traverse", "a.pt", "index.html")
    with pytest.raises(UserError, match=r"results\.json was not written by govern"):
        publish_figures("govern", "a.pt", "sweep_mu1.gif", sweep=True)
    Path("out/index.html").write_text("with my notes")
    with pytest.raises(UserError, match="edited"):
        publish_figures("traverse", "a.pt", "index.html")


@pytest.mark.parametrize("manifest", ["", "{", "3", "[[1]]"])
def test_files_are_protected_if_the_manifest_is_corrupt(manifest):
    publish_figures("traverse", "a.pt", "index.html")
    before = read_outputs()
    Path("out/.acbvae.json").write_text(manifest)
    with pytest.raises(UserError, match="was not written by traverse"):
        publish_figures("traverse", "b.pt", "index.html")
    assert read_outputs() == before


def test_file_created_during_the_run_is_kept():
    directory = OutputDirectory("out", "traverse", None, {})
    Path("out/index.html").write_text("mine")
    directory.publish({"index.html": b"ours"}, {})
    assert (read_outputs()["index.html"], read_outputs()["index-2.html"]) == (b"mine", b"ours")


def test_results_of_another_checkpoint_are_archived_and_a_rerun_changes_nothing():
    publish_figures("traverse", "a.pt", "index.html", "heatmap.png")
    archived = {f"earlier/a-traverse-1/{name}": content for name, content in read_outputs().items()}
    Path("out/notes.txt").write_text("mine")
    for _ in range(2):
        publish_figures("traverse", "b.pt", "index.html")
        outputs = read_outputs()
        assert json.loads(outputs.pop("results.json"))["checkpoint"] == "b.pt"
        assert outputs == archived | {"index.html": b"b.pt", "notes.txt": b"mine"}


def test_each_mode_keeps_its_results():
    publish_figures("govern", "a.pt", "sweep_mu1.gif", sweep=True)
    publish_figures("govern", "a.pt", "compare.gif", set=["mu1=3"])
    publish_figures("govern", "a.pt", "compare.gif", schedule=Path("hop.json"))
    assert {name: json.loads(x)["inputs"] for name, x in read_outputs().items() if name.endswith(".json")} == {
        "results_sweep.json": {"sweep": True},
        "earlier/a-set-1/results.json": {"set": ["mu1=3"]},
        "earlier/a-set-1/results_set.json": {"set": ["mu1=3"]},
        "results.json": {"schedule": "hop.json"},
        "results_schedule.json": {"schedule": "hop.json"},
    }
    assert {"sweep_mu1.gif", "compare.gif"} < set(read_outputs())
    publish_figures("govern", "b.pt", "compare.gif", set=["mu1=3"])
    assert {name for name in read_outputs() if "/" not in name} == {"compare.gif", "results.json", "results_set.json"}


def test_figure_patterns_cover_every_file_name_in_the_source():
    """Otherwise a conflict with a user's file would be detected only after the work is done."""
    paths = [ROOT / "govern.py", *ROOT.glob("acbvae_kit/report/*.py"), *ROOT.glob("acbvae_kit/steering/*.py")]
    source = "".join(path.read_text(encoding="utf-8") for path in paths)
    names = set(re.findall(r'"(\w+\.(?:png|gif)|index\.html)"', source))
    assert len(names) > 20
    assert [name for name in names if not re.fullmatch("|".join(FIGURE_PATTERNS.values()), name)] == []


def test_read_only_directory_is_rejected_before_a_search(cli, monkeypatch):
    def raise_permission_error(**_):
        raise PermissionError(errno.EACCES, "Permission denied")  # chmod has no effect on root

    cli(TRAIN)
    monkeypatch.setattr(tempfile, "TemporaryFile", raise_permission_error)
    monkeypatch.setattr(govern, "find_schedule", None)
    assert "Cannot write to the directory ckpt_govern" in cli(f"{GOVERN} --search reward", fails=True)


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_search_saves_the_latest_schedule(cli, monkeypatch, stop_signal):
    cli(TRAIN)
    yielded, optimize_schedule = [], search.optimize_schedule

    def interrupt_after_two_rounds(*arguments):
        for schedule in optimize_schedule(*arguments):
            yielded.append(schedule)
            yield schedule
            if len(yielded) == 2:
                signal.raise_signal(stop_signal)

    monkeypatch.setattr(search, "optimize_schedule", interrupt_after_two_rounds)
    assert cli(f"{GOVERN} --search reward", fails=True) == "Interrupted."
    saved, _ = schedules.load_schedule(Path("ckpt_govern/reward.json"), acbvae.load("ckpt.pt"))
    assert [np.array_equal(saved, schedule, equal_nan=True) for schedule in yielded] == [False, True]


def test_compare_replaces_only_its_own_figure(cli):
    cli(TRAIN)
    for _ in range(2):
        cli("compare ckpt.pt")
    Image.open("comparison.png").verify()
    Image.new("L", (2, 2)).save("mine.png")
    for name in ("mine.png", "ckpt.png"):
        assert "not written by compare.py" in cli(f"compare ckpt.pt --out {name}", fails=True)
