/** Puts an explorer into a page, in a shadow root so that neither can style the other. */

import { render } from "preact";
import { arrayCss } from "../array/ArrayViewer";
import graphCss from "../graph/graph.css";
import type { Source } from "../sources/source";
import appCss from "./app.css";
import { features } from "./features";
import { Shell } from "./Shell";
import { App, type Options } from "./state";

export function mount(element: HTMLElement, source: Source, options: Options = {}): App {
  const app = new App(source, options);
  app.plugins = [...features, ...(options.features ?? [])].flatMap((each) => each(app) ?? []);

  const host = element.appendChild(document.createElement("div"));
  // JupyterLab looks for this on the shadow host, and then leaves our keys alone.
  host.dataset.lmSuppressShortcuts = "true";
  for (const type of ["keydown", "keyup", "keypress"]) {
    host.addEventListener(type, (event) => event.stopPropagation());
  }
  const shadow = host.attachShadow({ mode: "open" });
  const sheet = new CSSStyleSheet();
  sheet.replaceSync([appCss, graphCss, arrayCss, ...app.plugins.map(({ css }) => css)].join("\n"));
  shadow.adoptedStyleSheets = [sheet];
  followTheme(app, host);
  render(<Shell app={app} />, shadow);
  app.signal.addEventListener("abort", () => {
    render(null, shadow);
    host.remove();
  });
  return app;
}

/** Every host says "dark" in its own way, but all of them make the text around us light. */
function followTheme(app: App, host: HTMLElement): void {
  const probe = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const update = () => {
    const { color } = getComputedStyle(host);
    if (!probe || !color) return;
    probe.fillStyle = color;
    probe.clearRect(0, 0, 1, 1);
    probe.fillRect(0, 0, 1, 1);
    app.dark.value = (probe.getImageData(0, 0, 1, 1).data[1] ?? 0) > 140;
  };
  const [shown, restyled] = [new ResizeObserver(update), new MutationObserver(update)];
  shown.observe(host);
  restyled.observe(document.documentElement, { attributes: true });
  restyled.observe(document.body, { attributes: true });
  const { signal } = app;
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", update, { signal });
  signal.addEventListener("abort", () => {
    shown.disconnect();
    restyled.disconnect();
  });
  update();
}
