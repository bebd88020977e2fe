import ast
import shutil
import zipfile

import pytest

import lit_jit
from tests.helpers import ROOT, succeeds

MAY_IMPORT = {
    "jit": set(),
    "data": set(),
    "optim": set(),
    "lm": {"data", "optim"},
    "train": {"lm", "data", "jit", "optim"},
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (
                name.split(".")[1] for alias in node.names if (name := prefix + alias.name).startswith("lit_jit.")
            )


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_go_one_way(part):
    files = [*ROOT.glob(f"lit_jit/{part}/**/*.py"), *ROOT.glob(f"lit_jit/{part}.py")]
    assert files and {name for path in files for name in imported(path)} <= MAY_IMPORT[part] | {part, "errors"}


def test_recipes_use_public_names_only():
    for path in ROOT.glob("recipes/*.py"):
        nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)]
        used = {node.attr for node in nodes if getattr(node.value, "id", "") == "lit_jit"} | set(imported(path))
        assert used <= set(lit_jit.__all__)
    assert all(getattr(lit_jit, name) for name in lit_jit.__all__)


def test_imports_are_lazy():
    # `import lightning` loads a little of transformers wherever that is installed, through torchmetrics.
    script = """
import sys
import lit_jit
assert "torch" not in sys.modules
import lightning
before = set(sys.modules)
from lit_jit import JitTransform
JitTransform()
heavy = ("transformers", "datasets", "thunder", "peft", "lit_jit.lm", "lit_jit.data")
assert not [name for name in set(sys.modules) - before if name.startswith(heavy)] and "datasets" not in sys.modules
"""
    succeeds("-c", script)
    done = succeeds("-X", "importtime", "-m", "recipes.squad", "--help")
    assert "global_batch_size" in done.stdout and " torch\n" not in done.stderr


def test_wheel_holds_everything_and_no_top_level_recipes(tmp_path):
    for name in ("lit_jit", "recipes"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    succeeds("-m", "build", "--no-isolation", cwd=tmp_path)  # the sdist, and a wheel from it
    names = set(zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))).namelist())
    sources = {str(path.relative_to(ROOT)) for path in ROOT.glob("lit_jit/**/*.py")}
    assert sources | {"lit_jit/py.typed", "lit_jit/data/sample.json", "lit_jit/recipes/squad.py"} <= names
    assert {name.split("/")[0].split("-")[0] for name in names} == {"lit_jit"} and any(
        "LICENSE" in name for name in names
    )


def test_errors_share_one_base_and_keep_their_built_in_one():
    kinds = {"CompileError": RuntimeError, "DataError": ValueError, "ModelError": ValueError, "RunError": ValueError}
    for name, built_in in kinds.items():
        assert issubclass(getattr(lit_jit, name), lit_jit.LitJitError)
        assert issubclass(getattr(lit_jit, name), built_in)
