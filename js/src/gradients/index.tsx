/** Gradients in the explorer: a plot and a focus. */

import { signal } from "@preact/signals";
import { useEffect } from "preact/hooks";
import type { Feature } from "../app/feature";
import { OpSet } from "../app/opset";
import type { Row } from "../generated/explorer/gradient_requests";
import type { Place } from "../generated/graph/schema";
import type { Source } from "../sources/source";
import { DepthPlot } from "./DepthPlot";
import { GradientSection } from "./GradientSection";
import css from "./gradients.css";
import { feeders, loadRows } from "./rows";

export const feature: Feature = (app) => {
  // The rows are fetched when first needed, and again if the explorer moves to another run.
  const loaded = signal<{ source: Source; rows: Row[] }>();
  const active = () => app.overview.value?.has_gradients ?? false;
  const rows = () => (loaded.value?.source === app.source.value ? loaded.value.rows : undefined);
  const titleFor = (place: Place) => `What feeds the gradient of ${place.key}`;

  async function load(): Promise<void> {
    const source = app.source.value;
    if (rows()) return;
    try {
      const count = app.overview.value?.ops ?? 0;
      loaded.value = { source, rows: await loadRows(source, count, app.signal) };
    } catch (error) {
      app.message.value = `Gradients: ${(error as Error).message}`;
    }
  }

  async function toggleFocus(place: Place): Promise<void> {
    const title = titleFor(place);
    await load();
    const all = rows();
    if (!all || app.focus.value?.title === title) {
      app.focus.value = undefined;
    } else {
      const ops = feeders(all, place.kind === "param" ? "param" : "op", place.index);
      app.focus.value = { ops: OpSet.of(ops), title, mode: "only" };
    }
    // The graph is laid out anew, so bring the selection back into view.
    await app.select(place.key);
  }

  function Plot() {
    useEffect(() => void load(), [app.source.value]);
    const all = rows();
    if (!all) return <p class="muted">Loading…</p>;
    return (
      <DepthPlot rows={all} selected={app.selection.value} onSelect={(op) => app.select(op)} />
    );
  }

  return {
    css,
    panels: () => (active() ? [{ name: "Gradients", View: Plot }] : []),
    Section: ({ details }) =>
      active() && (details.op || details.param) ? (
        <GradientSection
          key={details.place.key}
          app={app}
          details={details}
          focused={app.focus.value?.title === titleFor(details.place)}
          onFocus={() => toggleFocus(details.place)}
        />
      ) : null,
  };
};
