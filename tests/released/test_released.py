"""What a release stored still opens, and what it offered still works. `freeze.py` wrote the folders here."""

import json
import pickle
import re
import shutil
import struct
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
from safetensors.torch import load_file

from lit_jit import JitTransform, RunError, formats, run_recipe
from lit_jit.train.checkpointing.files import read_checkpoint, saved_in
from lit_jit.train.run_files import read_json
from recipes.sft import sft
from tests.helpers import assert_same_state, trainer
from tests.jit.tuning.script import train, tuned
from tests.released import freeze
from tests.train.jobs import weights

HERE = Path(__file__).parent
NEW_DEFAULTS = {"module_selector POSITIONAL_OR_KEYWORD '@blocks'": "module_selector POSITIONAL_OR_KEYWORD '@auto'"}


def releases_with(name):
    return [path.parent.name for path in sorted(HERE.glob(f"*/{name}"))]


def in_each_release_with(name):
    return pytest.mark.parametrize("release", releases_with(name), indirect=True)


def each_run(names):
    runs = [(release, name) for name in names for release in releases_with(name)]
    return pytest.mark.parametrize(("release", "name"), runs, indirect=["release"])


@pytest.fixture
def release(request, tmp_path):
    """A copy, with its own path in place of the placeholder."""
    home = shutil.copytree(HERE / request.param, tmp_path / "release")
    for path in home.glob("*/config.json"):
        path.write_text(path.read_text().replace(freeze.PLACEHOLDER, str(home)))
    for path in home.glob("*/checkpoints/*.ckpt"):
        checkpoint = torch.load(path, weights_only=True)
        settings = checkpoint["lit_jit"]["settings"]
        settings["model"] = settings["model"].replace(freeze.PLACEHOLDER, str(home))
        torch.save(checkpoint, path)
    return home


def unpickled(path, home):
    def moved(string):
        length = struct.unpack("<I", string[1])[0] - len(freeze.PLACEHOLDER) + len(bytes(home))
        return b"X" + struct.pack("<I", length) + bytes(home)

    return pickle.loads(re.sub(b"X(....)" + freeze.PLACEHOLDER.encode(), moved, path.read_bytes(), flags=re.DOTALL))


@each_run(freeze.RUNS)
def test_run_resumes_and_ends_where_its_release_ends(name, release):
    folder = release / name
    (checkpoint,) = saved_in(folder / "checkpoints")
    assert read_checkpoint(checkpoint)["global_step"] == freeze.STOP_AFTER_STEP
    logged = (folder / "metrics.csv").read_text().splitlines()
    run_recipe(freeze.recipe_of(name), ["--out", str(folder), "--resume", "--jit", "off"])
    assert_same_state(weights(folder), load_file(release / f"{name}-end/model.safetensors"), 1e-5)
    ours, theirs = (read_json(path / "summary.json", formats.SUMMARY) for path in (folder, release / f"{name}-end"))
    assert ours.keys() >= theirs.keys()
    assert ours["after"] == pytest.approx(theirs["after"], abs=1e-5)
    for key in ("steps", "examples", "before", "best_checkpoint"):
        assert ours[key] == theirs[key]
    assert (folder / "metrics.csv").read_text().count("\n") > len(logged)


@each_run(freeze.corrected_data())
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


@each_run(freeze.RUNS)
def test_saved_config_gives_the_same_settings(name, release, capsys):
    path = release / name / "config.json"
    run_recipe(freeze.recipe_of(name), ["--config", str(path), "--print-config"])
    stored = json.loads(path.read_text())["settings"] | {"out": None}
    assert stored.items() <= json.loads(capsys.readouterr().out)["settings"].items()


@in_each_release_with("rows.json")
def test_rows_and_their_order(release):
    assert freeze.rows(release) == json.loads((release / "rows.json").read_text())


@in_each_release_with("signatures.json")
def test_signatures(release):
    current = freeze.signatures()
    for name, released in json.loads((release / "signatures.json").read_text()).items():
        released = [NEW_DEFAULTS.get(parameter, parameter) for parameter in released]
        positional = [parameter for parameter in released if "POSITIONAL" in parameter]
        assert current[name][: len(positional)] == positional and set(released) <= set(current[name]), name
        added = set(current[name]) - set(released)
        assert not [parameter for parameter in added if "_empty" in parameter and "VAR_" not in parameter], name


@in_each_release_with("settings.json")
def test_recipe_settings_and_their_defaults(release):
    current = freeze.settings()
    for recipe, released in json.loads((release / "settings.json").read_text()).items():
        assert released.items() <= current[recipe].items()


@in_each_release_with("plans.json")
def test_plans_keep_their_names(release):
    from lit_jit.jit.tuning.plans import Plan

    names = json.loads((release / "plans.json").read_text())
    assert [Plan.named(name).name for name in names] == names


@in_each_release_with("callback")
def test_tuned_checkpoint_resumes_under_its_plan(release):
    folder = release / "callback"
    clock, transform = tuned()
    module = train(clock, transform, batches=freeze.TUNED_BATCHES, max_epochs=2, ckpt_path=folder / "tuned.ckpt")
    assert set(clock.plans) == {json.loads((folder / "report.json").read_text())["plan"]}
    assert transform.report.compiled_steps == freeze.TUNED_BATCHES
    assert_same_state(module, torch.load(folder / "end.pt"), 1e-5)


@in_each_release_with("callback")
def test_stored_plan_is_used(release):
    """A plan's file is named after the machine and the versions, so a short run shows the name that it has here."""
    train(*tuned(cache_dir="cache"), batches=2)
    (ours,) = Path("cache/plans").iterdir()
    (theirs,) = (release / "callback/plans").iterdir()
    shutil.copy(theirs, ours)
    clock, transform = tuned(cache_dir="cache")
    train(clock, transform, batches=2)
    assert clock.plans == [json.loads(theirs.read_text())["plan"]] * 2


@in_each_release_with("callback")
def test_pickled_callback_keeps_its_report_and_compiles_again(release):
    transform = pickle.loads((release / "callback/callback.pickle").read_bytes())
    assert isinstance(transform, JitTransform)
    assert json.loads((release / "callback/report.json").read_text()).items() <= transform.report.to_dict().items()
    transform.config.cache_dir = None
    assert_same_state(train(transform, batches=2), train(batches=2))
    assert transform.report.steps == 2


@in_each_release_with("pickled.json")
def test_what_pickles_name_is_still_found(release):
    for name in json.loads((release / "pickled.json").read_text()):
        assert resolve_name(name).__qualname__ == name.partition(":")[2]


@in_each_release_with("objects.pickle")
def test_pickled_objects_train_on(release):
    pytest.importorskip("kernels", reason="the transformers that made the pickled model names this package in it")
    theirs = unpickled(release / "objects.pickle", release)
    ours = freeze.used_objects(theirs["data"].source)
    for objects in (theirs, ours):
        trainer(max_steps=2).fit(objects["model"], objects["data"])
        trainer(max_steps=1).fit(objects["model"], objects["mix"])
    assert_same_state(theirs["model"], ours["model"], 1e-4)
    assert theirs["settings"][:2] == ours["settings"][:2]
    assert len(theirs["table"].train_dataloader()) == len(ours["table"].train_dataloader())


@in_each_release_with("full-end")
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
