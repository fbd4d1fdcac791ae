"""A wheel built from a clean copy of the sources holds a fresh front end."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
UV = os.environ.get("UV", "uv")
SOURCES = [
    "tfinspect",
    "labextension",
    ".gitignore",
    ".npmrc",
    "LICENSE",
    "README.md",
    "package.json",
    "package-lock.json",
    "pyproject.toml",
    "tsconfig.json",
]


def test_a_wheel_holds_a_fresh_front_end_and_installs_the_extension(tmp_path):
    source, prefix = tmp_path / "source", tmp_path / "prefix"
    source.mkdir()
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    for stale in ("widget.js", "left_over.js"):
        (source / "tfinspect/inspector/static" / stale).write_text("stale")

    # Unpacking the npm packages again takes most of a minute. So it links to those at hand.
    (source / "node_modules").mkdir()
    for package in (ROOT / "node_modules").iterdir():
        if package.name != ".package-lock.json":  # npm writes that one.
            (source / "node_modules" / package.name).symlink_to(package)
    environment = os.environ | {"npm_config_package_lock_only": "true"}
    build = ["build", "--quiet", "--wheel", source, "-o", tmp_path]
    subprocess.run([UV, *build], env=environment, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        static = {Path(name).name for name in archive.namelist() if "/inspector/static/" in name}
        assert static == {"plotly.js.gz", "widget.css", "widget.js"}
        assert b"Filter nodes" in archive.read("tfinspect/inspector/static/widget.js")
    assert (source / "package-lock.json").read_text() == (ROOT / "package-lock.json").read_text()

    install = ["pip", "install", "--no-deps", "--python", sys.executable, "--prefix", prefix, wheel]
    subprocess.run([UV, *install], check=True)
    extension = prefix / "share/jupyter/labextensions/tfinspect"
    manifest = json.loads((extension / "package.json").read_text())
    assert (extension / manifest["jupyterlab"]["_build"]["load"]).is_file()
    assert wheel.name.startswith(f"tfinspect-{manifest['version']}-")
