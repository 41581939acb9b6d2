/** A plot of a run's series, each as a line of means in a band from the least to the greatest. */

import { bytes, duration } from "../app/format";
import type { Chart, Plot } from "../generated/questions/watch/view/chart";
import { binsOf, floats, gather, numberText, roundGap, roundValues } from "./bins";
import { type Axis, type Drawing, middleOf, RED, widest } from "./drawing";

const PIXELS_PER_POINT = 3;
const [TOP, BOTTOM] = [8, 6];
// From this ratio of the greatest to the least value, the scale is logarithmic unless it was chosen.
const WIDE = 30;

export interface Curves extends Drawing {
  /** Undefined where a logarithmic scale is not possible. */
  isLog?: boolean;
}

export function drawCurves(chart: Chart, plot: Plot, axis: Axis, wantsLog?: boolean): Curves {
  const isLoss = plot === chart.loss;
  const height = isLoss ? 170 : 56;
  const bins = binsOf(chart.edges, axis.range, (axis.right - axis.left) / PIXELS_PER_POINT);
  const curves = plot.series.map((series) => {
    const [values, leasts, peaks] = [
      floats(series.values),
      floats(series.least),
      floats(series.peak),
    ];
    const points = bins.map((bin) => {
      const { value, bad } = gather(values, chart.edges, bin, chart.peaks_only);
      const finite = (all: Float32Array) => all.slice(bin.from, bin.to).filter(Number.isFinite);
      const least = chart.peaks_only ? value : Math.min(...finite(leasts));
      return { x: middleOf(axis, bin), value, bad, least, peak: Math.max(...finite(peaks)) };
    });
    return { ...series, points, drawn: points.filter(({ value }) => !Number.isNaN(value)) };
  });

  const drawn = curves.flatMap((curve) => curve.drawn);
  let low = isLoss ? Math.min(...drawn.map(({ least }) => least)) : 0;
  let high = Math.max(...drawn.map(({ peak }) => peak));
  if (high === low) [low, high] = [low - Math.abs(low) / 10, high + (Math.abs(high) / 10 || 1)];
  const isLog = low > 0 && drawn.length ? (wantsLog ?? high > WIDE * low) : undefined;
  if (isLoss && !isLog) {
    const gap = roundGap((high - low) / 6);
    [low, high] = [Math.floor(low / gap) * gap, Math.ceil(high / gap) * gap];
  }
  const scale = isLog ? Math.log10 : Number;
  const y = (value: number) =>
    TOP + ((scale(high) - scale(value)) / (scale(high) - scale(low))) * (height - TOP - BOTTOM);
  let levels = isLoss ? roundValues(low, high, 8) : [low, high];
  if (isLog && high > 10 * low) {
    const factors = high < 1000 * low ? [1, 3] : [1];
    levels = roundValues(Math.floor(scale(low)), scale(high), 6, 1)
      .flatMap((power) => factors.map((factor) => factor * 10 ** power))
      .filter((level) => level >= low && level <= high);
  }
  const text = (value: number, digits?: number) =>
    plot.unit ? { bytes, seconds: duration }[plot.unit](value) : numberText(value, digits);

  const picture = [
    drawn.length ? (
      levels.map((level) => (
        <g key={level} transform={`translate(${axis.left} ${y(level)})`}>
          <path class="grid" d={`M0 0H${axis.right - axis.left}`} />
          <text class="label" x={-6}>
            {text(level, isLoss ? 6 : 3)}
          </text>
        </g>
      ))
    ) : (
      <text x={axis.left + 8} y={height / 2}>
        No finite value was seen in these steps.
      </text>
    ),
    curves.map(({ label, colour, is_sparse, points, drawn }) => {
      const along = (part: "value" | "least" | "peak") =>
        drawn.map((point) => `${point.x.toFixed(1)} ${y(point[part]).toFixed(1)}`);
      const bad = points.flatMap(({ x, bad }) => (bad ? `${x} ${TOP}` : []));
      return (
        <g key={label} stroke={colour} fill={colour}>
          {drawn.length > 0 && [
            <path class="band" d={`M${[...along("peak"), ...along("least").reverse()]}z`} />,
            <path class="line" d={`M${along("value")}`} />,
          ]}
          {(is_sparse || drawn.length < 40) && <path class="dots" d={dots(along("value"))} />}
          <path class="dots large" stroke={RED} d={dots(bad)} />
        </g>
      );
    }),
  ];

  const read = (x: number) => {
    const step = axis.step(x);
    let at = bins.findIndex(({ last }) => last >= step);
    // A lone dot is too narrow to hit, so the pointer snaps to one that is near.
    for (const { is_sparse, points, drawn } of curves) {
      const near = is_sparse && drawn.length < bins.length / 4 ? drawn : [];
      const dot = near.find((point) => Math.abs(point.x - x) <= PIXELS_PER_POINT);
      if (dot) at = points.indexOf(dot);
    }
    const found = curves.flatMap(({ label, colour, points }) => {
      const point = points[at];
      return point && (point.bad || !Number.isNaN(point.value)) ? { ...point, label, colour } : [];
    });
    return {
      bin: bins[at],
      lines: found.map(({ label, colour, value, least, peak, bad }) => {
        const range = least < peak ? ` (${text(least, 3)} to ${text(peak, 3)})` : "";
        const parts = [Number.isNaN(value) ? "" : text(value) + range, bad ? "not finite" : ""];
        return { colour, name: label, value: parts.filter(Boolean).join(", and once or more ") };
      }),
      highlight: found.map(({ label, colour, x, value }) => {
        const point = Number.isNaN(value) ? [] : [`${x} ${y(value)}`];
        return <path key={label} class="dots large" stroke={colour} d={dots(point)} />;
      }),
    };
  };
  return { height, picture, read, isLog, binWidth: widest(bins) };
}

const dots = (points: string[]) => points.map((point) => `M${point}h0`).join("");
