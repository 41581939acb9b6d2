/** One quantity of a run, with a row for each layer. */

import type { ChartLayer, LayerHeatmap } from "../generated/questions/watch/view/chart";
import { binsOf, floats, gather, numberText } from "./bins";
import { type Axis, BLUE, type Drawing, ORANGE, RED, widest } from "./drawing";

const PIXELS_PER_CELL = 4;
// Each side of the colour scale has this many shades.
const SHADES = 8;
export const LETTER = 6.4;

export function drawHeatmap(map: LayerHeatmap, axis: Axis, peaksOnly: boolean): Drawing {
  const { layers, edges, span } = map;
  const rowHeight = Math.min(14, Math.max(4, 380 / layers.length));
  const height = rowHeight * layers.length;
  const [all, size] = [floats(map.values), edges.length - 1];
  const rows = layers.map((_, row) => all.subarray(row * size, (row + 1) * size));
  const bins = binsOf(edges, axis.range, (axis.right - axis.left) / PIXELS_PER_CELL);
  // A column in which nothing was measured is left out, so the one before it reaches further.
  const columns = bins
    .map((bin) => ({ bin, cells: rows.map((values) => gather(values, edges, bin, peaksOnly)) }))
    .filter(({ cells }) => cells.some(({ value, bad }) => bad || !Number.isNaN(value)));
  const bounds = [...columns.map(({ bin }) => bin.first), edges[size] ?? 0].map((step) =>
    Math.round(axis.x(step - 0.5)),
  );

  // One path for each shade, with a stroke for each run of cells that have it.
  const strokes = new Map<number, string>();
  layers.forEach(({ start }, row) => {
    const shades = columns.map(({ cells }) => {
      const { value = NaN, bad } = cells[row] ?? {};
      const heat = span ? Math.log(value / start) / Math.log(span) : value;
      return bad ? SHADES + 1 : Math.round(Math.min(1, Math.max(-1, heat)) * SHADES);
    });
    shades.forEach((shade, at) => {
      if (!shade) return;
      const from = shade === shades[at - 1] ? "" : `M${bounds[at]} ${(row + 0.5) * rowHeight}`;
      const to = shade === shades[at + 1] ? "" : `H${bounds[at + 1]}`;
      strokes.set(shade, (strokes.get(shade) ?? "") + from + to);
    });
  });

  const every = Math.ceil(12 / rowHeight);
  const room = Math.floor((axis.left - 8) / LETTER);
  const picture = [
    <rect class="field" x={axis.left} width={axis.right - axis.left} height={height} />,
    <g class="cells" stroke-width={rowHeight}>
      {[...strokes].map(([shade, d]) => (
        <path
          key={shade}
          d={d}
          stroke={shade > SHADES ? RED : shade > 0 ? ORANGE : BLUE}
          opacity={Math.abs(shade) / SHADES}
        />
      ))}
    </g>,
    layers.map(
      (layer, row) =>
        (row - (map.marked[0] ?? 0)) % every === 0 && (
          <text
            key={layer.address}
            class={map.marked.includes(row) ? "label marked" : "label"}
            x={axis.left - 6}
            y={(row + 0.5) * rowHeight}
          >
            {shortened(nameOf(layer), room)}
          </text>
        ),
    ),
  ];

  const read = (x: number, y: number) => {
    const row = Math.floor(y / rowHeight);
    const layer = layers[row];
    if (!layer) return { lines: [] };
    const at = x < axis.left ? -1 : columns.findLastIndex((_, at) => (bounds[at] ?? 0) <= x);
    const { bin, cells } = columns[at] ?? {};
    const { value = NaN, bad } = cells?.[row] ?? {};
    let text = span ? numberText(value, 3) : `${numberText(100 * value, 3)}%`;
    if (bad || Number.isNaN(value)) text = bad ? "not finite" : "not measured";
    const [from = axis.left, to = axis.right] = bin ? [bounds[at], bounds[at + 1]] : [];
    return {
      bin,
      layer: layer.address,
      lines: [{ name: nameOf(layer), value: bin ? `${map.name} ${text}` : "" }],
      highlight: [
        <rect class="field" y={row * rowHeight} width={axis.right} height={rowHeight} />,
        <rect class="outline" x={from} y={row * rowHeight} width={to - from} height={rowHeight} />,
      ],
    };
  };
  return { height, picture, read, binWidth: widest(bins) };
}

export const nameOf = ({ label, type }: ChartLayer) => (type ? `${label} ${type}` : label);

/** What stands before the number of a block is the same in most names, so it goes first. */
function shortened(name: string, room: number): string {
  if (name.length <= room) return name;
  const rest = name.slice(Math.min(name.length + 1 - room, name.search(/\b\d|$/)));
  return rest.length < room ? `…${rest}` : `…${rest.slice(0, room - 2)}…`;
}

export function ColourScale({ span }: { span: number }) {
  const colours = `${span ? `${BLUE}, ` : ""}transparent, ${ORANGE}`;
  return (
    <span class="key">
      {span ? `against its first values: ÷${span}` : "0"}
      <i class="scale" style={{ background: `linear-gradient(90deg, ${colours})` }} />
      {span ? `×${span}` : "100%"}
      <i class="square" style={{ background: RED }} />
      not finite
    </span>
  );
}
