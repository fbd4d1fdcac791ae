"""Long waits say what they are for."""

import sys
import threading

import pytest

import tfinspect
from tests.models import data, log_net, watched_predict
from tfinspect import progress
from tfinspect.replay.recorder import Recorder


class Screen:
    def __init__(self):
        self.text, self.written = "", threading.Event()

    def write(self, text):
        self.text += text
        if text:
            self.written.set()

    def flush(self):
        pass


@pytest.fixture
def slow_replays(monkeypatch):
    """Gives a function that makes the next replay last until progress shows."""

    def slow_down():
        screen, add = Screen(), Recorder.add
        monkeypatch.setattr(progress, "TICK_SECONDS", 0.01)
        monkeypatch.setattr(sys, "stderr", screen)

        def wait_and_add(*arguments):
            assert screen.written.wait(30)
            add(*arguments)

        monkeypatch.setattr(Recorder, "add", wait_and_add)
        return screen

    return slow_down


@pytest.mark.parametrize(
    ("wait", "activity"),
    [
        (lambda run, path: run.steps[-1].dumps, "replaying step 3"),
        (lambda run, path: run.steps[0].dumps[0].get_tensor(), "recomputing x:0"),
        (lambda run, path: run.find(tfinspect.has_inf_or_nan), "searching the recorded steps"),
        (lambda run, path: run.save(path), "saving the run"),
    ],
)
def test_a_long_wait_has_one_line(slow_replays, tmp_path, wait, activity):
    run = watched_predict(log_net(), data()[0], memory=0)
    assert run.steps[0].dumps
    screen = slow_replays()
    wait(run, tmp_path / "run.tfinspect")
    line, end = screen.text.split("\n")
    assert {part.partition("...")[0] for part in line.split("\r")[1:]} == {
        f"tfinspect is {activity}"
    }
    assert end == ""


def test_a_short_or_hidden_wait_says_nothing(capsys, monkeypatch):
    monkeypatch.setattr(progress, "TICK_SECONDS", 60)
    with progress.shown("waiting"):
        pass
    monkeypatch.setattr(progress, "TICK_SECONDS", 0.001)
    with progress.hidden(), progress.shown("waiting"):
        threading.Event().wait(0.05)
    assert capsys.readouterr().err == ""
