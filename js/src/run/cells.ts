/** Which layer and step lie under a point of a run's picture, and what was measured there. */

import type { Chart, Panel } from "../generated/cards/run_chart";

export interface Cell {
  row?: number;
  column?: number;
}

/** A point on the labels has only a row, and one on the loss curve only a column. */
export function cellAt(chart: Chart, panel: Panel, x: number, y: number): Cell {
  const within = (index: number, count: number) =>
    index >= 0 && index < count ? Math.floor(index) : undefined;
  const columns = chart.spans.length;
  return {
    row: within((y - chart.top) / panel.row_height, panel.labels.length),
    column: within(((x - chart.left) / (chart.right - chart.left)) * columns, columns),
  };
}

export function readingOf(chart: Chart, panel: Panel, { row, column }: Cell): string {
  const parts = [panel.labels[row ?? -1]];
  const span = chart.spans[column ?? -1];
  if (span && column !== undefined) {
    const [first, last] = span.map((step) => step.toLocaleString("en"));
    parts.push(first === last ? `step ${first}` : `peak of steps ${first} to ${last}`);
    if (row !== undefined) {
      parts.push(`${panel.name} ${format(valueAt(panel, row * chart.spans.length + column))}`);
    }
    parts.push(chart.losses[column] && `loss ${chart.losses[column]}`);
  }
  return parts.filter(Boolean).join(" · ");
}

function valueAt(panel: Panel, position: number): number {
  const bytes = atob(panel.values).slice(4 * position, 4 * position + 4);
  const { buffer } = Uint8Array.from(bytes, (byte) => byte.charCodeAt(0));
  return new DataView(buffer).getFloat32(0, true);
}

function format(value: number): string {
  if (Number.isFinite(value)) return value.toPrecision(3);
  return Number.isNaN(value) ? "not measured" : "not finite";
}
