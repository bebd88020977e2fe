"""What a release stored still opens, and what it offered still works. `freeze.py` wrote the folders here."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lit_jit import RunError, formats, run_recipe
from lit_jit.train.checkpointing.files import read_checkpoint, saved_in
from lit_jit.train.json_files import read_json
from recipes.sft import sft
from recipes.squad import squad
from tests.helpers import assert_same_state
from tests.released import freeze
from tests.train.jobs import weights

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/signatures.json"))
NEW_DEFAULTS = {"module_selector POSITIONAL_OR_KEYWORD '@blocks'": "module_selector POSITIONAL_OR_KEYWORD '@auto'"}


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path):
    """A copy, with its own path in place of the placeholder."""
    home = shutil.copytree(request.param, tmp_path / "release")
    for path in home.glob("*/config.json"):
        path.write_text(path.read_text().replace(freeze.PLACEHOLDER, str(home)))
    for path in home.glob("*/checkpoints/*.ckpt"):
        checkpoint = torch.load(path, weights_only=True)
        settings = checkpoint["lit_jit"]["settings"]
        settings["model"] = settings["model"].replace(freeze.PLACEHOLDER, str(home))
        torch.save(checkpoint, path)
    return home


@pytest.mark.parametrize("name", freeze.RUNS)
def test_run_resumes_and_ends_where_its_release_ends(name, release):
    folder = release / name
    (checkpoint,) = saved_in(folder / "checkpoints")
    assert read_checkpoint(checkpoint)["SquadDataModule"]["batches_done"] == freeze.STOP_AFTER_STEP
    logged = (folder / "metrics.csv").read_text().splitlines()
    run_recipe(squad, ["--out", str(folder), "--resume", "--jit", "off"])
    assert_same_state(weights(folder), load_file(release / f"{name}-end/model.safetensors"), 1e-5)
    ours, theirs = (read_json(path / "summary.json", formats.SUMMARY) for path in (folder, release / f"{name}-end"))
    assert ours.keys() == theirs.keys() and ours["after"] == pytest.approx(theirs["after"], abs=1e-5)
    assert all(ours[key] == theirs[key] for key in ("steps", "examples", "before", "best_checkpoint"))
    assert (folder / "metrics.csv").read_text().count("\n") > len(logged)


@pytest.mark.parametrize("name", freeze.corrected_data())
def test_run_on_data_that_is_now_read_better_goes_on_with_one_notice(name, release, capsys):
    def resume(steps, rows):
        (release / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        run_recipe(sft, ["--out", str(release / name), "--resume", f"max_steps={steps}"])
        return capsys.readouterr().err.count("started by lit_jit 0.2.0")

    def newest():
        return read_checkpoint(saved_in(release / name / "checkpoints")[-1])

    rows = freeze.corrected_data()[name]
    if name == "copies":  # its tokens are the same, so a change to them still shows
        with pytest.raises(SystemExit, match="2"):
            resume(6, rows[1:])
    before = {key: value.clone() for key, value in newest()["state_dict"].items()}
    assert resume(6, rows) == 1
    assert {int(state["step"]) for state in newest()["optimizer_states"][0]["state"].values()} == {6}
    assert 0 < max((newest()["state_dict"][key] - value).abs().max() for key, value in before.items()) < 1e-3
    assert resume(7, rows) == 0


@pytest.mark.parametrize("name", freeze.RUNS)
def test_saved_config_gives_the_same_settings(name, release, capsys):
    path = release / name / "config.json"
    run_recipe(squad, ["--config", str(path), "--print-config"])
    stored = json.loads(path.read_text())["settings"] | {"out": None}
    assert stored.items() <= json.loads(capsys.readouterr().out)["settings"].items()


def test_rows_and_their_order(release):
    assert freeze.rows(release) == json.loads((release / "rows.json").read_text())


def test_signatures_and_recipe_settings(release):
    current = freeze.signatures()
    for name, released in json.loads((release / "signatures.json").read_text()).items():
        released = [NEW_DEFAULTS.get(parameter, parameter) for parameter in released]
        positional = [parameter for parameter in released if "POSITIONAL" in parameter]
        assert current[name][: len(positional)] == positional and set(released) <= set(current[name]), name
        added = set(current[name]) - set(released)
        assert not [parameter for parameter in added if "_empty" in parameter and "VAR_" not in parameter], name


def test_raising_a_version_migrates_old_files_and_refuses_later_ones(release):
    def rename(content):
        content["count"] = content.pop("steps")

    path = release / "full-end/summary.json"
    second = formats.Format(migrations=(rename,))
    migrated = read_json(path, second)
    assert (migrated["format_version"], migrated["count"]) == (2, json.loads(path.read_text())["steps"])
    path.write_text(json.dumps(migrated))
    assert read_json(path, second) == migrated
    with pytest.raises(RunError, match="format_version 2.*Upgrade"):
        read_json(path, formats.SUMMARY)
