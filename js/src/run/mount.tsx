/** Puts the picture of a run into a notebook or a report. */

import type { AnyModel } from "@anywidget/types";
import { signal } from "@preact/signals";
import { render } from "preact";
import type { Chart } from "../generated/cards/run_chart";
import { type Props, RunChart } from "./RunChart";
import css from "./run.css";

function mountChart(element: Element, props: Props): ShadowRoot {
  const shadow = element.appendChild(document.createElement("div")).attachShadow({ mode: "open" });
  const sheet = new CSSStyleSheet();
  sheet.replaceSync(css);
  shadow.adoptedStyleSheets = [sheet];
  render(<RunChart {...props} />, shadow);
  return shadow;
}

/** The kernel pushes the chart while its cell runs, and hears of a click only afterwards. */
export function mountLiveChart(element: Element, model: AnyModel, lifetime: AbortSignal): void {
  const [chart, message] = [signal<Chart>(), signal("")];
  const pull = () => {
    chart.value = model.get("chart") ?? undefined;
  };
  const hear = (reply: { message: string }) => {
    message.value = reply.message;
  };
  const onOpen = (address: string) => {
    message.value = `Opening ${address || "the model"} as soon as the kernel is free.`;
    model.send({ open: address });
  };
  pull();
  model.on("change:chart", pull);
  model.on("msg:custom", hear);
  const shadow = mountChart(element, { chart, message, onOpen });
  lifetime.addEventListener("abort", () => {
    model.off("change:chart", pull);
    model.off("msg:custom", hear);
    render(null, shadow);
  });
}

/** Takes the place of the static picture, in a report that has one. */
export function mountReportChart(onOpen?: (address: string) => void): void {
  const data = document.getElementById("tl-chart");
  const place = document.getElementById("tl-history");
  if (!data || !place) return;
  place.replaceChildren();
  mountChart(place, { chart: signal(JSON.parse(data.textContent)), onOpen });
}
