"""The view's speed in a real browser, on a very large step, tensor and history of layers.

Run it with `uv run python -m tests.benchmarks.view`. Times are taken in the page, from the event
to the first frame that shows its result.
"""

import statistics
import tempfile
from pathlib import Path

from playwright.sync_api import expect

from tests.browser import cells
from tests.browser.lab import chromium, jupyter_server, origin, visit

ROUNDS = 7

LARGE_STEP = """
from tfinspect.inspector import registry

# Optimising a graph of this size takes minutes, and has no bearing on the view.
tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
x = inputs = keras.Input((8,))
for depth in range(245):
    x = layers.Dense(8, "tanh", name=f"dense_{depth}")(x)
x = layers.Lambda(lambda t: tf.where(t > 0, t, -np.inf), name="mask")(x)
x = layers.Lambda(lambda t: t - t, name="centre")(x)
model = keras.Model(inputs, x)
model.compile("adam", "mse")
with tfinspect.capture() as run:
    model.fit(np.ones((4, 8)), np.ones((4, 8)), verbose=0)
"""

LARGE_TENSOR = """
@tf.function
def spread(column):
    return tf.math.log(column[:, None] + tf.range(10_000.0))


step = tfinspect.watch(spread, memory=2**30)
step(tf.range(5_000.0)[::-1])
run = step.run
"""

# The view's speed does not depend on where the statistics came from, so they are made up.
MANY_LAYERS = """
from tfinspect.record.layers import WIDTH, LayerStep

model = keras.Sequential([keras.Input((8,)), layers.Dense(8)])
model.compile("adam", "mse")
with tfinspect.capture(every=1) as run:
    model.fit(np.ones((4, 8)), np.ones((4, 8)), verbose=0)
paths, rng = [f"net/dense_{n}" for n in range(300)], np.random.default_rng(0)
for step in range(1000):
    rows = rng.lognormal(size=(300, WIDTH))
    rows[:, 2], rows[:, 5] = -rows[:, 2], 0
    run.calls[0].layer_steps[step] = LayerStep.of(paths, rows)
run
"""

HELPERS = """() => {
    window.view = () => [...document.querySelectorAll(".jp-OutputArea .tfinspect")].at(-1);
    window.$ = selector => view()?.querySelector(selector);
    window.timed = async (act, done, withCharts) => {
        await new Promise(resolve => setTimeout(resolve, 700));  // The last round's charts finish.
        const start = performance.now();
        await act();
        do {
            if (performance.now() - start > 30_000) throw new Error(view()?.innerText);
            await new Promise(requestAnimationFrame);
        } while (!done());
        // Charts are drawn just after the frame that has their data, and show in the next.
        if (withCharts) await new Promise(requestAnimationFrame);
        await new Promise(resolve => setTimeout(resolve));
        return performance.now() - start;
    };
    window.type = text => {
        $("[role=searchbox]").value = text;
        $("[role=searchbox]").dispatchEvent(new Event("input"));
    };
}"""

FIRST_PAINT = """async ready => {
    await jupyterapp.commands.execute("notebook:clear-cell-output");
    return timed(() => void jupyterapp.commands.execute("notebook:run-cell"), () => $(ready));
}"""

FILTER = """async text => {
    const before = $(".tfi-columns").textContent;
    return timed(() => type(text), () => $(".tfi-columns").textContent !== before);
}"""

SWITCH = """async () => {
    const before = $("[aria-current]").title;
    const moved = () => ($("[aria-current]")?.title ?? before) !== before;
    return timed(() => $("[aria-label='Ignore mask']").click(), moved);
}"""

SELECT = """async () => {
    const before = $(".tfi-heading b").textContent;
    const drawn = () => $(".tfi-heading b").textContent !== before && $("[aria-busy=false]");
    return timed(() => $("[aria-label^=Input] button").click(), drawn, true);
}"""

SCROLL = """async share => {
    const scroller = $(".tfi-scroller");
    const top = Math.floor((scroller.scrollHeight * share) / 25) * 25;
    const arrived = () => $(`[role=treeitem][style*="top: ${top}px"]`);
    return timed(() => (scroller.scrollTop = top), arrived);
}"""

WHOLE_SLICE = """async () => {
    const button = $(".tfi-pan .tfi-chip");
    const before = button.ariaPressed;
    return timed(() => button.click(), () => button.ariaPressed !== before, true);
}"""

PICK_LAYER = """async fraction => {
    const plot = $(".tfi-plot .nsewdrag");
    const { left, top, width, height } = plot.getBoundingClientRect();
    const [clientX, clientY] = [left + width * fraction, top + height * fraction];
    const at = { clientX, clientY, bubbles: true };
    const shown = () => $("[aria-label^='Statistics of']").ariaLabel;
    const before = shown();
    plot.dispatchEvent(new MouseEvent("mousemove", at));
    const click = () => {
        plot.dispatchEvent(new MouseEvent("mousedown", at));
        plot.dispatchEvent(new MouseEvent("mouseup", at));
    };
    return timed(click, () => shown() !== before, true);
}"""

PICK_STATISTIC = """async name => {
    const list = $("[aria-label=Statistic]");
    const choose = () => {
        list.value = name;
        list.dispatchEvent(new Event("change"));
    };
    const drawn = () => $(`[aria-label^='Heatmap of ${name.replace("_", " ")} in']`);
    return timed(choose, drawn, true);
}"""


def measure(lab):
    """Yields each measure's name with its figures and their unit."""
    received = []
    lab.page.on("websocket", lambda s: s.on("framereceived", lambda f: received.append(len(f))))
    lab.start("speed.ipynb")
    lab.page.evaluate(HELPERS)
    lab.run(cells.SETUP)
    yield from large_tensor(lab, received)
    lab.delete_cells_after(1)
    yield from many_layers(lab)
    lab.delete_cells_after(1)
    yield from large_step(lab)


def many_layers(lab):
    page = lab.page
    lab.run(MANY_LAYERS)
    lab.inline.get_by_role("tab", name="Layers").click()
    expect(lab.inline.locator(".tfi-plot .hm")).to_have_count(2)
    lab.inline.get_by_role("application").scroll_into_view_if_needed()
    clicks = [page.evaluate(PICK_LAYER, (n + 1) / (ROUNDS + 1)) for n in range(ROUNDS)]
    yield "300 layers by 1,000 steps: click a layer, with its histograms", clicks, "ms"
    names = ["mean", "min", "max", "weight_norm", "gradient_norm", "update_ratio", "std"]
    yield "choose another statistic", [page.evaluate(PICK_STATISTIC, n) for n in names], "ms"


def large_step(lab):
    page = lab.page
    lab.run(LARGE_STEP)
    nodes = int(lab.evaluate("len({dump.node_name for dump in run.origin.recorded.dumps})"))
    # Each round starts with no tree in the kernel, as the first look at a run does.
    lab.run("registry.inspection_of(run).tree = None\nrun")
    expect(origin(lab.inline)).to_be_visible()
    rounds = range(ROUNDS)
    paints = [page.evaluate(FIRST_PAINT, "[aria-current]") for _ in rounds]
    yield f"{nodes:,} nodes: first paint", paints, "ms"
    lab.inline.scroll_into_view_if_needed()
    yield "switch", [page.evaluate(SWITCH) for _ in rounds], "ms"
    yield "select, with its charts", [page.evaluate(SELECT) for _ in rounds], "ms"
    texts = ["matmul", "/dense_1.*mul/", "adam", "tanh", "/^mul/", "dense_22", "a"]
    yield "filter", [page.evaluate(FILTER, text) for text in texts], "ms"
    yield "scroll", [page.evaluate(SCROLL, (n * 0.37 + 0.1) % 0.9) for n in rounds], "ms"


def large_tensor(lab, received):
    page, rounds = lab.page, range(ROUNDS)
    lab.run(LARGE_TENSOR)
    lab.run("run")
    expect(origin(lab.inline)).to_be_visible()
    paints, sizes = [], []
    for _ in rounds:
        received.clear()
        paints.append(page.evaluate(FIRST_PAINT, ".tfi-view:has(.bars) .heatmap-label"))
        sizes.append(sum(received) / 1000)
    yield "50 million elements: view with histogram and heatmap", paints, "ms"
    yield "sent for that, with the widget's code", sizes, "kB"
    wholes, sizes = [], []
    for _ in rounds:
        received.clear()
        wholes.append(page.evaluate(WHOLE_SLICE))
        sizes.append(sum(received) / 1000)
        page.evaluate(WHOLE_SLICE)
    yield "heatmap of the whole slice", wholes, "ms"
    yield "sent for that", sizes, "kB"


def main():
    print(f"| Measure | Median of {ROUNDS} | Worst |\n| --- | --- | --- |")
    with (
        tempfile.TemporaryDirectory() as home,
        jupyter_server(Path(home)) as server,
        chromium() as browser,
        visit(browser, server) as lab,
    ):
        for name, figures, unit in measure(lab):
            median, worst = statistics.median(figures), max(figures)
            print(f"| {name} | {median:.0f} {unit} | {worst:.0f} {unit} |", flush=True)


if __name__ == "__main__":
    main()
