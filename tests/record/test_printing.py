"""Nothing from the user's data reaches a terminal as a code."""

import numpy as np
import pandas as pd

from tests.models import net, watched_fit
from tfinspect.record.printing import printable


def test_only_control_characters_are_spelled_out():
    assert printable("größe\t−1\n温度") == "größe\t−1\n温度"
    assert printable("\x1b[2J\r\x9b\u202e\udc80") == r"\x1b[2J\r\x9b\u202e\udc80"


def test_a_verdict_shows_codes_in_names_as_text(capsys):
    code = "\x1b[2J"
    frame = pd.DataFrame(np.ones((8, 2), "float32"), [f"{i}{code}" for i in range(8)], ["a", code])
    frame.iloc[2, 1] = np.nan
    run = watched_fit(net(width=2), frame, np.ones(8))
    assert run.origin.columns == (code,)
    for text in str(run), repr(run), str(run.origin), capsys.readouterr().err:
        assert "\x1b" not in text
        assert "[2J" in text
