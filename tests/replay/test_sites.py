"""Which source files count as the user's own."""

import sys
import types

import pytest

from tfinspect.graph import sites


@pytest.mark.parametrize(
    ("file", "is_users"),
    [
        ("train.py", True),
        ("models/keras/layers.py", True),
        ("vendored/ops.py", False),
        ("six.py", False),
        ("checkout/keras_hub/src/layer.py", False),
    ],
)
def test_packages_are_known_outside_site_packages(file, is_users, tmp_path, monkeypatch):
    (installed := tmp_path / "vendored-1.0.dist-info").mkdir()
    (installed / "RECORD").write_text("vendored/ops.py,sha256=x,1\nsix.py,,\n")
    framework = types.SimpleNamespace(__file__=str(tmp_path / "checkout/keras_hub/__init__.py"))
    monkeypatch.setitem(sys.modules, "keras_hub", framework)
    monkeypatch.syspath_prepend(tmp_path)
    assert sites.is_users(str(tmp_path / file)) == is_users
