import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_wheel_contains_all_package_files(tmp_path):
    pip = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path]
    subprocess.run([*pip, ROOT], check=True)
    packed = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    for package in (ROOT / "wmeval_sdk", ROOT / "plugins/wmeval_plugins", ROOT / "adapters/wmeval_adapters"):
        files = {path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"}
        assert {path.relative_to(package.parent).as_posix() for path in files | {package / "py.typed"}} <= packed
