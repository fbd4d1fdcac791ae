// Bundles the widget and Plotly into the Python package, and the extension for `jupyter-builder`.
import { readFileSync, rmSync, writeFileSync } from "node:fs";
import { gzipSync } from "node:zlib";
import { build } from "esbuild";

const STATIC = "tfinspect/inspector/static";
const shared = { bundle: true, format: "esm", target: "es2022", logLevel: "warning" };

// Nothing from an earlier build may reach a wheel.
for (const folder of [STATIC, "build/extension", "build/labextension"]) {
  rmSync(folder, { recursive: true, force: true });
}

await Promise.all([
  build({
    ...shared,
    entryPoints: [
      { in: "labextension/widget.tsx", out: "widget" },
      { in: "labextension/style/index.css", out: "widget" },
      { in: "labextension/plotly.ts", out: "plotly" },
    ],
    outdir: STATIC,
    minify: true,
    // Plotly's only style sheet is for maps.
    plugins: [
      {
        name: "no-maps",
        setup: (b) => b.onLoad({ filter: /maplibre.*\.css$/ }, () => ({ contents: "" })),
      },
    ],
    define: { global: "globalThis" },
    banner: { js: "/* Includes MIT-licensed code from Preact and plotly.js. */" },
  }),
  build({
    ...shared,
    entryPoints: ["labextension/plugin.ts"],
    outdir: "build/extension",
    external: ["@jupyterlab/*", "@lumino/*"],
    loader: { ".svg": "text" },
  }),
]);

// The kernel sends Plotly to the page, and a third of its size goes faster over a slow line.
writeFileSync(`${STATIC}/plotly.js.gz`, gzipSync(readFileSync(`${STATIC}/plotly.js`)));
rmSync(`${STATIC}/plotly.js`);
