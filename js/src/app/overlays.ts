/** The built-in overlays, and how any overlay becomes colours and a legend. */

import type { Node } from "../generated/graph/schema";
import type { Overlay } from "./feature";
import { count } from "./format";
import { amountOf, FORMATS, metricsOf } from "./metrics";
import type { App } from "./state";

const HEALTH = { bad: "harmful", quiet: "harmless", finite: "finite", unchecked: null };

const PARAMETERS: Overlay = {
  name: "Parameters",
  value: (node) => node.params ?? 0,
  format: count,
};
const NON_FINITE: Overlay = {
  name: "Non-finite",
  category: (node) => HEALTH[node.health ?? "finite"],
  categories: { harmful: "var(--tl-bad)", harmless: "var(--tl-warn)", finite: "var(--tl-good)" },
};

const ZERO = "var(--tl-bg)";
const tint = (colour: string, share: number) =>
  `color-mix(in srgb, ${colour} ${Math.round(share * 100)}%, var(--tl-bg))`;
const heat = (level: number) => tint("var(--tl-heat)", 0.12 + 0.68 * level);

export interface Paint {
  overlay: Overlay;
  /** A node's fill, and the figure that goes with it. */
  of(node: Node): { fill: string; text: string };
  legend: [fill: string, text: string][];
}

/** A plugin's overlays or panels, which it may give as a list or work out on each render. */
export const listed = <T>(items?: T[] | (() => T[])) =>
  typeof items === "function" ? items() : (items ?? []);

export function overlaysOf(app: App): Overlay[] {
  const metrics = metricsOf(app.overview.value).map((metric) => ({
    name: metric.title,
    note: metric.note,
    value: (node: Node) => amountOf(metric, node),
    format: FORMATS[metric.unit],
  }));
  const added = app.plugins.flatMap(({ overlays }) => listed(overlays));
  return [PARAMETERS, ...metrics, NON_FINITE, ...added];
}

/** The scale spans the `nodes` that are drawn closed, so that it always uses its whole range. */
export function paint(overlay: Overlay, nodes: Node[]): Paint {
  const unknown = { fill: "url(#unknown)", text: "unknown" };
  const finished = (of: Paint["of"], legend: Paint["legend"]): Paint => {
    if (nodes.some((node) => of(node) === unknown)) legend.push([unknown.fill, unknown.text]);
    return { overlay, of, legend };
  };
  if ("category" in overlay) {
    const fill = (name: string) => tint(overlay.categories[name] ?? ZERO, 0.4);
    const used = new Set(nodes.map((node) => overlay.category(node)));
    const names = Object.keys(overlay.categories).filter((name) => used.has(name));
    const of = (node: Node) => {
      const name = overlay.category(node);
      return name === null ? unknown : { fill: fill(name), text: name };
    };
    return finished(
      of,
      names.map((name) => [fill(name), name]),
    );
  }
  const values = nodes.map((node) => overlay.value(node) ?? 0).filter((v) => v > 0 && v < Infinity);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const fill = (value: number) => {
    if (!Number.isFinite(value)) return tint("var(--tl-bad)", 0.5);
    return value <= 0 ? ZERO : heat(low < high ? Math.log(value / low) / Math.log(high / low) : 1);
  };
  const of = (node: Node) => {
    const value = overlay.value(node);
    return value === null ? unknown : { fill: fill(value), text: overlay.format(value) };
  };
  const middle = Number(Math.sqrt(low * high).toPrecision(1));
  const marks = [high, middle, low].filter((mark) => low <= mark && mark <= high);
  const legend = [...new Set(marks), 0].map((mark): [string, string] => [
    fill(mark),
    overlay.format(mark),
  ]);
  return finished(of, legend);
}
