/** Activation and gradient size along the model, on logarithmic axes. A click selects an op. */

import { useMemo, useState } from "preact/hooks";
import type { Row } from "../generated/explorer/gradient_requests";
import { blocksOf, type Column, columnsOf, size } from "./rows";

const WIDTH = 360;
const LEFT = 38;
const CHART = 112;
const TITLE = 26;
const HEIGHT = 2 * (TITLE + CHART) + 40;
const LETTER = 6;
const MOST_COLUMNS = 320;

interface Props {
  rows: Row[];
  selected?: { start: number; stop: number };
  onSelect(op: number): void;
}

export function DepthPlot({ rows, selected, onSelect }: Props) {
  const columns = useMemo(() => columnsOf(rows, MOST_COLUMNS), [rows]);
  const blocks = useMemo(() => blocksOf(rows, columns), [columns]);
  const [hovered, setHovered] = useState<Column>();
  if (!columns.length) return <p class="muted">No op has a gradient.</p>;
  const step = (WIDTH - LEFT) / columns.length;
  const isSelected = (column: Column) =>
    !!selected && column.start < selected.stop && selected.start < column.stop;
  const told = hovered ?? columns.find(isSelected);
  const row = told && rows[told.op];
  const pooled = rows.filter(({ grad }) => grad).length;
  return (
    <div class="gradient-plot">
      <svg viewBox={`0 0 ${WIDTH} ${HEIGHT}`} onMouseLeave={() => setHovered(undefined)}>
        <title>Activation and gradient size by depth</title>
        {blocks.map(({ address, start, stop }, at) => {
          const [x, width] = [LEFT + start * step, (stop - start) * step];
          const names = [address.split(".").slice(-2).join("."), address.split(".").at(-1) ?? ""];
          return (
            <g key={start} class="block">
              {at % 2 === 0 && <rect x={x} y={TITLE} width={width} height={2 * CHART + TITLE} />}
              <text x={x + width / 2} y={HEIGHT - 19} text-anchor="middle">
                {names.find((name) => name.length * LETTER <= width)}
              </text>
            </g>
          );
        })}
        <Chart name="activation" title="Largest activation" top={0} columns={columns} />
        <Chart name="gradient" title="Gradient norm" top={TITLE + CHART} columns={columns} />
        <text x={LEFT} y={HEIGHT - 4}>
          input
        </text>
        <text x={WIDTH} y={HEIGHT - 4} text-anchor="end">
          loss
        </text>
        {columns.map((column, at) => (
          // biome-ignore lint/a11y/noStaticElementInteractions: the graph selects the same ops by key
          <rect
            key={column.start}
            class={`column${column.bad ? " bad" : ""}${isSelected(column) ? " selected" : ""}`}
            data-op={rows[column.op]?.label}
            x={LEFT + at * step}
            y={TITLE}
            width={step}
            height={2 * CHART + TITLE}
            onMouseEnter={() => setHovered(column)}
            onClick={() => onSelect(column.op)}
          />
        ))}
      </svg>
      <p class="gradient-readout">
        {row ? (
          <>
            <code>{row.label}</code> activation {size(row.absmax)}, gradient{" "}
            {row.grad?.nonfinite ? "not finite" : size(row.grad?.norm)}
            <br />
            <span class="muted">{row.module}</span>
          </>
        ) : (
          <span class="muted">Click a point to select its op.</span>
        )}
      </p>
      <p class="muted">
        The {pooled.toLocaleString("en")} ops that have a gradient, in order
        {pooled > columns.length && `, pooled by their largest into ${columns.length} columns`}.
        {columns.some((column) => isZero(column, "activation") || isZero(column, "gradient")) &&
          " A ring below an axis marks an exact zero, as when a gradient has underflowed."}
        {columns.some((column) => column.bad) && " Red marks gradients that are not finite."}
      </p>
    </div>
  );
}

interface ChartProps {
  name: "activation" | "gradient";
  title: string;
  top: number;
  columns: Column[];
}

/** The norm leaves out cells that are not finite, so in a bad column a zero is no real one. */
const isZero = (column: Column, name: ChartProps["name"]) => column[name] === 0 && !column.bad;

function Chart({ name, title, top, columns }: ChartProps) {
  const xOf = (at: number) => LEFT + ((at + 0.5) * (WIDTH - LEFT)) / columns.length;
  const radius = columns.length > 80 ? 1.2 : 2.6;
  // Zero has no place on a logarithmic axis, so it breaks the line and is marked below it.
  const points = columns.flatMap((column, at) => {
    const [value, x] = [column[name], xOf(at)];
    return value ? [{ at, x, power: Math.log10(value) }] : [];
  });
  const powers = points.length ? points.map(({ power }) => power) : [0];
  const low = Math.floor(Math.min(...powers));
  const high = Math.max(Math.ceil(Math.max(...powers)), low + 1);
  const y = (power: number) => top + TITLE + (CHART * (high - power)) / (high - low);
  const stride = Math.ceil((high - low) / 4);
  const ticks = Array.from({ length: (high - low) / stride + 1 }, (_, at) => low + at * stride);
  const path = points.map(
    ({ at, x, power }, i) => `${i && columns[at - 1]?.[name] !== 0 ? "L" : "M"}${x} ${y(power)}`,
  );
  return (
    <g class={name}>
      <text class="title" x={LEFT} y={top + TITLE - 8}>
        {title}
      </text>
      {ticks.map((power) => (
        <g key={power}>
          <line x1={LEFT} x2={WIDTH} y1={y(power)} y2={y(power)} />
          <text x={LEFT - 5} y={y(power) + 3} text-anchor="end">
            {Math.abs(power) < 3 ? 10 ** power : `1e${power}`}
          </text>
        </g>
      ))}
      <path d={path.join("")} />
      {points.map(({ at, x, power }) => (
        <circle key={at} cx={x} cy={y(power)} r={radius} />
      ))}
      {columns.map(
        (column, at) =>
          isZero(column, name) && (
            <circle key={at} class="zero" cx={xOf(at)} cy={y(low) + 6} r={radius} />
          ),
      )}
    </g>
  );
}
