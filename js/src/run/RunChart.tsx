/** The picture of a run, which Python has drawn, with a choice of quantity, hover and click. */

import { type Signal, useSignal } from "@preact/signals";
import type { Chart } from "../generated/cards/run_chart";
import { cellAt, readingOf } from "./cells";

export interface Props {
  chart: Signal<Chart | undefined>;
  /** Why the latest click has not opened its layer. */
  message?: Signal<string>;
  onOpen?(address: string): void;
}

export function RunChart({ chart: source, message, onOpen }: Props) {
  const chosen = useSignal("");
  // In the picture's own pixels, so that the reading follows new data under a resting pointer.
  const pointer = useSignal<[number, number] | undefined>(undefined);
  const chart = source.value;
  const panel =
    chart?.panels.find(({ name }) => name === chosen.value) ?? chart?.panels[chart.shown];
  if (!chart || !panel) return null;

  const locate = (event: MouseEvent): [number, number] => {
    const box = (event.currentTarget as Element).getBoundingClientRect();
    const scale = chart.width / box.width;
    return [(event.clientX - box.left) * scale, (event.clientY - box.top) * scale];
  };
  const open = (event: MouseEvent) => {
    const address = panel.addresses[cellAt(chart, panel, ...locate(event)).row ?? -1];
    if (address !== undefined) onOpen?.(address);
  };
  const { row, column } = pointer.value ? cellAt(chart, panel, ...pointer.value) : {};
  const step = (chart.right - chart.left) / chart.spans.length;
  return (
    <div class="run">
      <div class="choices">
        {chart.panels.map(({ name }) => (
          <button
            type="button"
            key={name}
            aria-pressed={name === panel.name}
            onClick={() => {
              chosen.value = name;
            }}
          >
            {name}
          </button>
        ))}
      </div>
      {/* biome-ignore lint/a11y/useKeyWithClickEvents: the graph's search reaches every layer by keyboard */}
      <svg
        role="img"
        aria-label={panel.caption}
        class={onOpen && row !== undefined ? "opens" : ""}
        viewBox={`0 0 ${chart.width} ${panel.height}`}
        width={chart.width}
        onClick={open}
        onPointerMove={(event) => {
          pointer.value = locate(event);
        }}
        onPointerLeave={() => {
          pointer.value = undefined;
        }}
      >
        <image href={panel.picture} width={chart.width} height={panel.height} />
        {row !== undefined && (
          <rect
            x={chart.left}
            y={chart.top + row * panel.row_height}
            width={chart.right - chart.left}
            height={panel.row_height}
          />
        )}
        {column !== undefined && (
          <rect
            x={chart.left + column * step}
            y={12}
            width={step}
            height={chart.top - 12 + panel.labels.length * panel.row_height}
          />
        )}
      </svg>
      <output>
        {readingOf(chart, panel, { row, column }) || (
          <span>
            {panel.caption} {onOpen && "A click on a layer opens it in the graph."}
          </span>
        )}
      </output>
      {message?.value && <p role="status">{message.value}</p>}
    </div>
  );
}
