"""Saving and loading the record. No test here needs TensorFlow."""

import json
import os
import zipfile

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.record.strategies import DTYPES, HeldSource, content, sources
from tfinspect.record import NotKeptError, Symptom, archive
from tfinspect.record.archive import container


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.tfinspect"


def ramps(count, start=0):
    """Different arrays of 400 bytes each."""
    return [np.full(100, start + index, "float32") for index in range(count)]


def kept(step):
    def is_kept(dump):
        try:
            return dump.get_tensor() is not None
        except NotKeptError:
            return False

    return [dump.index for dump in step.dumps if is_kept(dump)]


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(source=sources(), ignored=st.lists(st.text()).map(tuple))
def test_any_record_round_trips(path, source, ignored):
    archive.save(source, ignored, path)
    loaded, loaded_ignored = archive.load(path)
    assert content(loaded) == content(source)
    assert loaded_ignored == ignored


@pytest.mark.parametrize("dtype", [*DTYPES, object], ids=lambda dtype: np.dtype(dtype).name)
def test_every_dtype_round_trips_in_every_layout(path, dtype):
    strings = [b"", b"a\x00", b"\xff\xfe", "é".encode(), b"<b>", b"\x00"]
    matrix = np.array(strings if dtype is object else range(6)).astype(dtype).reshape(2, 3)
    if dtype is object:
        matrix.flat[:] = strings  # A fixed-width array drops trailing zero bytes.
    source = HeldSource()
    source.add_chain([matrix, matrix.T, matrix[:, ::2], matrix[:0], matrix[1, 1, ...]])
    archive.save(source, (), path)
    loaded, _ = archive.load(path)
    assert content(loaded) == content(source)
    assert not any(dump.get_tensor().flags.writeable for dump in loaded.steps[0].dumps)


def test_the_file_is_strict_json_and_plain_npy(path):
    source = HeldSource()
    source.add_chain([np.array([b"word"], object), *ramps(1), *ramps(1)])
    source.calls[0].losses.extend([1.0, np.inf, np.nan])
    archive.save(source, (), path)
    with zipfile.ZipFile(path) as file:
        arrays = [np.load(file.open(name)) for name in file.namelist() if name.endswith(".npy")]
        documents = {
            name: json.loads(file.read(name), parse_constant=pytest.fail)
            for name in file.namelist()
            if not name.endswith(".npy")
        }
    assert len(arrays) == 3  # The string's bytes, its length, and one of the two equal ramps.
    assert documents["tfinspect.json"] == {"format": "tfinspect", "version": 1}
    assert documents["run.json"]["calls"][0]["losses"] == [1.0, "inf", "nan"]


def test_the_budget_goes_to_the_error_step_nearest_the_origin(path):
    source = HeldSource(memory=3 * 400)
    source.add_chain(ramps(7), batch=np.ones(1000))
    failed = source.add_chain(ramps(7, start=7), number=5, symptom=Symptom(raised=True))
    archive.save(source, (), path, origins=[failed.dumps[4]])
    assert source.fetched == list(failed.dumps[3:6])
    healthy, failed = archive.load(path)[0].steps
    assert (kept(healthy), kept(failed)) == ([], [3, 4, 5])
    assert healthy.batch.shape == (1000,)
    assert failed.dumps[0].summary.mean == 7
    with pytest.raises(NotKeptError, match=r"op_0:0 was not kept.*memory"):
        failed.dumps[0].get_tensor()


def test_long_strings_count_against_the_budget(path):
    source = HeldSource(memory=500)
    source.add_chain([np.array([b"x" * 1000], object), *ramps(1)])
    archive.save(source, (), path)
    assert kept(archive.load(path)[0].steps[0]) == [1]


def test_objects_are_left_out_and_never_pickled(path):
    source = HeldSource()
    source.add_chain(ramps(2), batch=np.array([print], object))
    source.values[source.steps[0], 0] = np.array([print], object)
    archive.save(source, (), path)
    (step,) = archive.load(path)[0].steps
    assert kept(step) == [1]
    with pytest.raises(NotKeptError, match="batch of step 0 was not kept"):
        _ = step.batch


def test_a_step_that_cannot_be_replayed_now_does_not_stop_the_save(path):
    source = HeldSource()
    del source.traces[source.add_chain(ramps(1))]
    source.add_chain(ramps(1), number=1)
    archive.save(source, (), path)
    loaded, _ = archive.load(path)
    assert [loaded.is_replayed(step) for step in loaded.steps] == [False, True]
    with pytest.raises(NotKeptError, match="could not be replayed"):
        _ = loaded.steps[0].dumps


def test_a_loaded_run_can_be_saved_over_its_own_file(path):
    source = HeldSource(memory=800)
    source.add_chain(ramps(4))
    archive.save(source, (), path)
    first, _ = archive.load(path)
    archive.save(first, (), path)
    second, _ = archive.load(path)
    path.unlink()
    assert content(second) == content(first)
    assert kept(second.steps[0]) == [0, 1]


@pytest.mark.parametrize("failure", [OSError("No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file_whole(path, failure):
    class Failing(HeldSource):
        def tensor(self, dump):
            if dump.index == 2:
                raise failure
            return super().tensor(dump)

    archive.save(HeldSource(), ("old",), path)
    before = path.read_bytes()
    source = Failing()
    source.add_chain(ramps(4))
    with pytest.raises(type(failure)):
        archive.save(source, ("new",), path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_save_removes_the_draft_of_a_killed_one_but_not_that_of_a_running_one(path):
    abandoned, foreign = (path.with_name(f".tfinspect-{name}.part") for name in ("0" * 16, "mine"))
    with container.writing(path.with_name("running.tfinspect")):
        for file in abandoned, foreign:
            file.write_bytes(b"PK")
        archive.save(HeldSource(), (), path)
    left = {file.name for file in path.parent.iterdir()}
    assert left == {path.name, foreign.name, "running.tfinspect"}


def test_paths_are_taken_as_people_type_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    archive.save(HeldSource(), ("a",), "~/new folder/run")
    assert archive.load("~/new folder/run")[1] == ("a",)
    assert (tmp_path / "new folder" / "run").is_file()


@pytest.mark.skipif(os.name != "posix", reason="needs links and file modes")
def test_saving_again_keeps_a_link_and_the_permissions(path):
    archive.save(HeldSource(), (), path)
    path.chmod(0o600)
    link = path.with_name("latest")
    link.symlink_to(path)
    archive.save(HeldSource(), ("new",), link)
    assert link.is_symlink()
    assert archive.load(path)[1] == ("new",)
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_bad_path_is_named(tmp_path):
    with pytest.raises(IsADirectoryError, match="it is a folder"):
        archive.save(HeldSource(), (), tmp_path)
    with pytest.raises(TypeError, match="path of a file, but received None"):
        archive.save(HeldSource(), (), None)
    with pytest.raises(FileNotFoundError, match="missing"):
        archive.load(tmp_path / "missing")
