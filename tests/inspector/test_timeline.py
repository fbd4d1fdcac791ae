from array import array

import numpy as np

from tfinspect.inspector.timeline import curve
from tfinspect.record import Call


def test_a_long_history_is_thinned_and_keeps_its_spike():
    losses = np.ones(100_003)
    losses[54_321], losses[-1] = 1e6, np.nan
    thinned = curve(Call("fit", "net", losses=array("f", losses)))
    assert len(thinned["x"]) <= 600
    assert thinned["y"][thinned["x"].index(54_321)] == 1e6
    assert thinned["log"]
