/** Puts the chart of a run into a notebook or a report. */

import type { AnyModel } from "@anywidget/types";
import { type Signal, signal } from "@preact/signals";
import { render } from "preact";
import { mount } from "../app/mount";
import type { App } from "../app/state";
import type { Chart } from "../generated/questions/watch/view/chart";
import type { ReportedChart } from "../generated/questions/watch/view/page";
import type { Answer, Click } from "../generated/questions/watch/view/widget";
import { EmbeddedSource } from "../sources/embedded";
import { RunChart } from "./RunChart";
import css from "./run.css";

const GONE = "The kernel is gone, so nothing more can be opened. Run the cell again.";
const CUT_OFF = "The kernel ended before the run did. This is the last that was heard of the run.";

/** Returns the removal. */
function mountChart(
  element: Element,
  chart: Signal<Chart | undefined>,
  answer: Signal<Answer | undefined>,
  onOpen?: (click: Click) => void,
): () => void {
  const host = element.appendChild(document.createElement("div"));
  const shadow = host.attachShadow({ mode: "open" });
  const sheet = new CSSStyleSheet();
  sheet.replaceSync(css);
  shadow.adoptedStyleSheets = [sheet];
  const width = signal(0);
  const observer = new ResizeObserver(() => {
    width.value = host.clientWidth || width.value;
  });
  observer.observe(host);
  const Root = () =>
    chart.value && width.value ? (
      <RunChart chart={chart.value} width={width.value} answer={answer.value} onOpen={onOpen} />
    ) : null;
  render(<Root />, shadow);
  return () => {
    observer.disconnect();
    render(null, shadow);
  };
}

/** The kernel pushes the card and the chart while its cell runs. A click may wait behind it. */
export function mountLiveChart(element: Element, model: AnyModel, lifetime: AbortSignal): void {
  const [chart, answer] = [signal<Chart>(), signal<Answer>()];
  const card = element.appendChild(document.createElement("div"));
  let isGone = false;
  const lose = () => {
    isGone = true;
    answer.value = { text: model.get("is_running") ? CUT_OFF : GONE };
  };
  const pulls = {
    "change:card": () => showCard(card, model.get("card")),
    "change:chart": () => {
      chart.value = model.get("chart") ?? undefined;
    },
    "change:answer": () => {
      answer.value = model.get("answer") ?? undefined;
    },
  };
  for (const pull of Object.values(pulls)) pull();
  const listeners = { ...pulls, comm_live_update: lose, "comm:close": lose };
  for (const [event, listener] of Object.entries(listeners)) {
    model.on(event, listener);
    lifetime.addEventListener("abort", () => model.off(event, listener));
  }
  const remove = mountChart(element, chart, answer, (click) => {
    if (isGone) return;
    answer.value = { text: "This opens as soon as the kernel is free." };
    try {
      model.send(click);
    } catch {
      // This is the only sign of a kernel that was shut down rather than restarted.
      lose();
    }
  });
  lifetime.addEventListener("abort", remove);
}

/** The card is HTML that Python has escaped. What the reader has unfolded stays so. */
function showCard(element: HTMLElement, html: string): void {
  const folds = () => [...element.querySelectorAll("details")];
  const title = (fold: Element) => fold.firstElementChild?.textContent;
  const open = folds().flatMap((fold) => (fold.open ? title(fold) : []));
  element.innerHTML = html;
  element.querySelector("div")?.style.removeProperty("max-width");
  for (const fold of folds()) fold.open ||= open.includes(title(fold));
}

/** Takes the place of the still picture. `showOwn` opens a key in the report's own graph. */
export function mountReportChart(showOwn?: (key: string) => void): void {
  const data = document.getElementById("tl-chart");
  const place = document.getElementById("tl-history");
  if (!data || !place) return;
  const { chart, traces, graphs }: ReportedChart = JSON.parse(data.textContent);
  const answer = signal<Answer>();
  let shown = Object.keys(traces)[0];
  let app: App | undefined;
  const open = ({ trace: name, layer, steps }: Click) => {
    shown = name || shown;
    const trace = traces[shown ?? ""];
    if (!trace) return;
    answer.value = { text: trace.caption, step: trace.step, clicked: steps };
    const [graph, key] = [graphs[trace.graph ?? -1], layer ?? trace.key];
    app?.dispose();
    app = graph && mount(place, new EmbeddedSource(graph));
    if (!app) showOwn?.(key);
    else if (key) void app.select(key);
  };
  place.replaceChildren();
  mountChart(place, signal(chart), answer, shown ? open : undefined);
}
