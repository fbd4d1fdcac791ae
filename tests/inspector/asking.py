"""Send the view's requests with no browser."""

import json

from tfinspect.inspector import protocol, registry


def ask(method, run, **params):
    request = {
        "ticket": "1",
        "method": method,
        "params": {"run": registry.inspection_of(run).key, **params},
    }
    reply, _ = protocol.answer(request)
    return json.loads(json.dumps(reply, allow_nan=False))


def view(run, *todo):
    return ask("view", run, todo=todo, start=0, count=300, jumps=None)["result"]
