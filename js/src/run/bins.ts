/** The rows of a history, gathered into bins of one width, and the round values of an axis. */

/** The first and the last step in view. */
export type Range = [number, number];

export interface Bin {
  first: number;
  last: number;
  /** It holds the rows from `from` up to, but without, `to`. */
  from: number;
  to: number;
}

export interface Gathered {
  /** The mean or the peak of the finite values, or NaN if there is none. */
  value: number;
  /** Whether a value was not finite. */
  bad: boolean;
}

/**
 * At most about `most` bins. Old steps share a row and recent ones do not, so a bin is as wide as
 * the widest row in view, or else the change of width would look like a change in the run.
 */
export function binsOf(edges: number[], [low, high]: Range, most: number): Bin[] {
  const rows = edges
    .slice(1)
    .map((end, from) => ({ first: edges[from] ?? 0, last: end - 1, from, to: from + 1 }))
    .filter(({ first, last }) => last >= low && first <= high);
  const widths = rows.map(({ first, last }) => last + 1 - first);
  const width = 2 ** Math.ceil(Math.log2(Math.max((high + 1 - low) / most, ...widths)));
  const bins: Bin[] = [];
  for (const row of rows) {
    const open = bins.at(-1);
    if (open && Math.floor(open.first / width) === Math.floor(row.first / width)) {
      Object.assign(open, { last: row.last, to: row.to });
    } else bins.push(row);
  }
  return bins;
}

export function gather(values: Float32Array, edges: number[], bin: Bin, peaks: boolean): Gathered {
  let [total, steps, peak, bad] = [0, 0, -Infinity, false];
  for (let row = bin.from; row < bin.to; row++) {
    const [value = NaN, width] = [values[row], (edges[row + 1] ?? 0) - (edges[row] ?? 0)];
    bad ||= value === Infinity;
    if (!Number.isFinite(value)) continue;
    total += value * width;
    steps += width;
    peak = Math.max(peak, value);
  }
  return { value: peaks && steps ? peak : total / steps, bad };
}

export function floats(base64: string): Float32Array {
  return new Float32Array(Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0)).buffer);
}

/** 1, 2 or 5 times a power of ten. */
export function roundGap(least: number): number {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * ([1, 2, 5].find((factor) => power * factor >= least) ?? 10);
}

export function roundValues(low: number, high: number, most: number, least = 0): number[] {
  const gap = roundGap(Math.max((high - low) / most, least));
  const first = Math.ceil(low / gap - 1e-9);
  const length = Math.floor(high / gap + 1e-9) + 1 - first;
  return Array.from({ length }, (_, n) => (first + n) * gap + 0);
}

export const stepText = (step: number) => step.toLocaleString("en");

export function stepsText(first: number, last: number): string {
  return first === last
    ? `step ${stepText(first)}`
    : `steps ${stepText(first)} to ${stepText(last)}`;
}

export function numberText(value: number, digits = 4): string {
  const rounded = Number(value.toPrecision(digits));
  const size = Math.abs(rounded);
  return size && (size < 1e-3 || size >= 1e6)
    ? rounded.toExponential()
    : rounded.toLocaleString("en", { maximumFractionDigits: 9 });
}
