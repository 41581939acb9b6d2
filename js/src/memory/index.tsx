/** A profile's memory over the pass, as a plot in which a click selects an op. */

import { useState } from "preact/hooks";
import type { Feature } from "../app/feature";
import { bytes } from "../app/format";
import type { App } from "../app/state";
import type { MemoryColumn } from "../generated/graph/schema";
import css from "./memory.css";

const WIDTH = 360;
const LEFT = 50;
const TOP = 16;
const FLOOR = 170;
const PEAK_REACH = 7;

export const feature: Feature = (app) => {
  const View = () => <MemoryPlot app={app} />;
  return {
    css,
    panels: () => (app.overview.value?.memory?.length ? [{ name: "Memory", View }] : []),
  };
};

function MemoryPlot({ app }: { app: App }) {
  const columns = app.overview.value?.memory ?? [];
  const [hovered, setHovered] = useState<MemoryColumn>();
  const [clicked, setClicked] = useState<MemoryColumn>();
  const highest = Math.max(...columns.map(({ nbytes }) => nbytes));
  const peak = columns.find(({ nbytes }) => nbytes === highest);
  const selection = app.selection.value;
  const inSelection = ({ op }: MemoryColumn) =>
    !!selection && selection.kind !== "param" && selection.start <= op && op < selection.stop;
  // An op has a bar in each pass, and a closed box has many.
  const chosen = clicked && inSelection(clicked) ? clicked : undefined;
  const isSelected = (column: MemoryColumn) => (chosen ? column === chosen : inSelection(column));
  const told = hovered ?? columns.find(isSelected) ?? peak;
  const step = (WIDTH - LEFT) / columns.length;
  const y = (nbytes: number) => FLOOR - ((FLOOR - TOP) * nbytes) / highest;
  // The peak is drawn last and reaches over its neighbours, so that a thin bar can be hit.
  const bars = columns
    .map((column, at) => ({
      column,
      at,
      margin: column === peak ? Math.max(PEAK_REACH - step, 0) / 2 : 0,
    }))
    .sort((one, other) => Number(one.column === peak) - Number(other.column === peak));
  return (
    <div class="memory-plot">
      <svg viewBox={`0 0 ${WIDTH} ${FLOOR + 18}`} onMouseLeave={() => setHovered(undefined)}>
        <title>Memory held over the pass</title>
        {[0, highest / 2, highest].map((nbytes) => (
          <g key={nbytes}>
            <line x1={LEFT} x2={WIDTH} y1={y(nbytes)} y2={y(nbytes)} />
            <text x={LEFT - 5} y={y(nbytes) + 3} text-anchor="end">
              {bytes(nbytes)}
            </text>
          </g>
        ))}
        {bars.map(({ column, at, margin }) => (
          // biome-ignore lint/a11y/noStaticElementInteractions: the graph selects the same ops by key
          <g
            key={at}
            class={`level ${passOf(column)}${isSelected(column) ? " selected" : ""}`}
            data-op={column.label}
            onMouseEnter={() => setHovered(column)}
            onClick={() => {
              setClicked(column);
              app.select(column.op);
            }}
          >
            <rect
              class="reach"
              x={LEFT + at * step - margin}
              y={TOP}
              width={step + 2 * margin}
              height={FLOOR - TOP}
            />
            <rect
              x={LEFT + at * step}
              y={y(column.nbytes)}
              width={step}
              height={FLOOR - y(column.nbytes)}
            />
          </g>
        ))}
        <text class="forward" x={LEFT} y={FLOOR + 14}>
          forward
        </text>
        {columns.some(({ backward }) => backward) && (
          <text class="backward" x={WIDTH} y={FLOOR + 14} text-anchor="end">
            backward
          </text>
        )}
      </svg>
      {told && (
        <p class="memory-readout">
          {bytes(told.nbytes)} {told.backward ? "in the backward pass of" : "at"}{" "}
          <code>{told.label}</code>
          {told === peak && ", the peak"}
          <br />
          <span class="muted">{told.module}</span>
        </p>
      )}
      <p class="muted">
        Memory held beyond what was there before the run, at the ops that allocate. In a long run a
        bar is the highest of several ops. Click a bar to select its op.
      </p>
    </div>
  );
}

const passOf = ({ backward }: MemoryColumn) => (backward ? "backward" : "forward");
