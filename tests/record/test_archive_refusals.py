"""A file that is not a sound saved run gets a refusal that names the cause."""

import io
import json
import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.record.strategies import HeldSource, content
from tfinspect.record import archive

quick = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


@pytest.fixture(scope="module")
def source():
    source = HeldSource()
    values = [np.arange(6.0), np.ones(2, ml_dtypes.bfloat16), np.array([b"a", b"bc"], object)]
    source.add_chain(values, batch=({"x": np.arange(3)}, None))
    return source


@pytest.fixture(scope="module")
def sound(source, tmp_path_factory):
    path = tmp_path_factory.mktemp("sound") / "run.tfinspect"
    archive.save(source, (), path)
    return path.read_bytes()


@pytest.fixture
def load(tmp_path):
    def load(data, **options):
        (tmp_path / "file").write_bytes(data)
        return archive.load(tmp_path / "file", **options)[0]

    return load


def members(data):
    with zipfile.ZipFile(io.BytesIO(data)) as file:
        return {name: file.read(name) for name in file.namelist()}


def zipped(contents, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as file:
        for name, data in contents.items():
            file.writestr(name, data)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"loss,accuracy\n", "not a saved tfinspect run"),
        (pickle.dumps({"steps": []}), "not a saved tfinspect run"),
        (zipped({}), "a zip file, but not a saved"),
        (zipped({"config.json": "{}"}), "a zip file, but not a saved"),
        (zipped({"tfinspect.json": "[]"}), "a zip file, but not a saved"),
        (zipped({"tfinspect.json": '{"format": "tfinspect", "version": 2}'}), "2.*newer.*Upgrade"),
        (zipped({"tfinspect.json": '{"format": "tfinspect", "version": "1"}'}), "damaged.*version"),
        (zipped({"tfinspect.json": '{"format": "tfinspect", "version": 1}'}), "damaged.*run.json"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_foreign_and_newer_files(load, data, cause):
    with pytest.raises(ValueError, match=f"Cannot load .*file: .*{cause}"):
        load(data)


def test_a_file_cut_anywhere_is_called_truncated(load, sound):
    for length in range(1, len(sound), 7):
        with pytest.raises(ValueError, match="truncated"):
            load(sound[:length])


def test_a_file_past_the_limit_is_refused_from_its_table_of_contents(load, sound):
    buffer = io.BytesIO(sound)
    with zipfile.ZipFile(buffer, "a") as file:
        file.writestr("arrays/99.npy", b"")
        file.getinfo("arrays/99.npy").file_size = archive.MAX_BYTES
    with pytest.raises(ValueError, match=r"too large.*limit is 2,147,483,648.*max_bytes"):
        load(buffer.getvalue())
    with pytest.raises(ValueError, match="limit is 100"):
        load(sound, max_bytes=100)


def test_a_packing_method_without_a_bound_is_refused(load, sound):
    with pytest.raises(ValueError, match="unknown method"):
        load(zipped(members(sound), zipfile.ZIP_BZIP2))


def test_a_pickled_array_is_refused_and_not_run(load, sound, tmp_path):
    marker = tmp_path / "unpickled"

    class Payload:
        def __reduce__(self):
            return marker.touch, ()

    buffer = io.BytesIO()
    np.save(buffer, np.array([Payload()], object), allow_pickle=True)
    with pytest.raises(ValueError, match="pickled objects"):
        load(zipped(members(sound) | {"arrays/0.npy": buffer.getvalue()}))
    assert not marker.exists()


@pytest.mark.parametrize(
    "header",
    [
        b"{'descr': '<f8', 'fortran_order': False, 'shape': (1000000000000,)}",
        b"{'descr': '<f8', 'fortran_order': False, 'shape': (",
    ],
)
def test_an_array_with_a_false_header_is_refused(load, sound, header):
    array = b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header
    with pytest.raises(ValueError, match="damaged"):
        load(zipped(members(sound) | {"arrays/0.npy": array}))


@pytest.mark.parametrize(
    ("field", "value"), [("input_indexes", [9]), ("input_indexes", [-1]), ("shape", "big")]
)
def test_a_record_that_makes_no_sense_is_refused(load, sound, field, value):
    step = json.loads(members(sound)["steps/0.json"])
    step["dumps"][1][1][field] = value
    with pytest.raises(ValueError, match="damaged"):
        load(zipped(members(sound) | {"steps/0.json": json.dumps(step)}))


def test_a_key_from_a_later_release_is_skipped(load, sound, source):
    run = json.loads(members(sound)["run.json"]) | {"comment": "added later"}
    loaded = load(zipped(members(sound) | {"run.json": json.dumps(run)}))
    assert content(loaded) == content(source)


@settings(quick, max_examples=600)
@given(data=st.data())
def test_a_damaged_file_gives_the_refusal_or_the_right_content(load, sound, source, data):
    damaged = bytearray(sound)
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(damaged)))
        patch = data.draw(st.binary(max_size=8))
        # Overwriting in place leaves the offsets right, and so gets deepest into the reader.
        length = data.draw(st.sampled_from([len(patch)] * 4 + [0, 50]))
        damaged[start : start + length] = patch
    try:
        loaded = load(bytes(damaged))
    except archive.ArchiveError as refusal:
        causes = ("truncated", "damaged", "not a saved", "too large")
        assert any(cause in str(refusal) for cause in causes)  # noqa: PT017
    else:
        assert content(loaded) == content(source)
