// Bundles the view: as the anywidget module, for reports, and as input for the JupyterLab builder.

import { readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { build } from "esbuild";

const shared = {
  bundle: true,
  format: "esm",
  target: "es2022",
  minify: true,
  define: { global: "globalThis" },
  loader: { ".css": "text" },
  // plotly.js imports a stylesheet for maps, which slotviz does not draw.
  plugins: [
    {
      name: "no-map-styles",
      setup: (bundler) => bundler.onLoad({ filter: /maplibre-gl\.css$/ }, () => ({ contents: "" })),
    },
  ],
  logLevel: "warning",
};

rmSync("lib", { recursive: true, force: true });
const { metafile } = await build({
  ...shared,
  entryPoints: ["src/hosts/widget.ts"],
  outdir: "slotviz/static",
  metafile: true,
});
await build({
  ...shared,
  entryPoints: ["src/hosts/report.ts"],
  outdir: "slotviz/static",
});
await build({
  ...shared,
  entryPoints: ["src/hosts/plugin.ts"],
  outdir: "lib",
  splitting: true,
  external: ["@jupyterlab/*", "@lumino/*"],
});

// Minifying drops the licences of what is bundled, and they must travel with it.
const folders = Object.keys(metafile.inputs).flatMap(
  (file) => file.match(/^.*node_modules\/(@[^/]+\/)?[^/]+/)?.[0] ?? [],
);
const notices = [...new Set(folders)].sort().map((folder) => {
  const { name, version, license } = JSON.parse(readFileSync(`${folder}/package.json`, "utf8"));
  const file = readdirSync(folder).find((each) => /^licen[cs]e/i.test(each));
  return `${name} ${version} (${license})\n\n${file ? readFileSync(`${folder}/${file}`, "utf8") : ""}`;
});
writeFileSync("slotviz/static/third-party-licenses.txt", notices.join(`\n${"-".repeat(72)}\n\n`));
