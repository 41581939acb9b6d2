/** One small row for each op, and what the plot and the focus work out from them. */

import type { Row } from "../generated/explorer/gradient_requests";
import type { Document } from "../generated/records/schema";
import type { Source } from "../sources/source";

/** A file has the records at hand; a kernel sends the rows a page at a time. */
export async function loadRows(source: Source, count: number, signal: AbortSignal): Promise<Row[]> {
  const { document } = source as { document?: Document | null };
  if (document) {
    return document.ops.map((op) => ({
      ...op,
      module: document.modules[document.calls[op.call]?.module ?? 0]?.address ?? "",
      parents: op.parents ?? [],
      params: (op.args ?? []).flatMap((arg) => arg.param ?? []),
    }));
  }
  const rows: Row[] = [];
  while (rows.length < count) {
    const page = await source.request<Row[]>({ type: "gradient_rows", start: rows.length }, signal);
    if (!page.result.length) break;
    rows.push(...page.result);
  }
  return rows;
}

/** The ops through which gradient comes back to an op or a parameter, the op itself included. */
export function feeders(rows: Row[], kind: "op" | "param", index: number): number[] {
  const found = new Set(kind === "op" ? [index] : []);
  rows.forEach((row, at) => {
    const reads = kind === "param" && row.params.includes(index);
    const carries = row.grad || row.autograd_function;
    if (carries && (reads || row.parents.some((parent) => found.has(parent)))) found.add(at);
  });
  return [...found];
}

export function largestNorm(rows: Row[], start: number, stop: number): number | null {
  let largest: number | null = null;
  for (let at = start; at < stop; at++) {
    const norm = rows[at]?.grad?.norm;
    if (norm != null && (largest === null || norm > largest)) largest = norm;
  }
  return largest;
}

/** Consecutive ops that share a column of the plot. */
export interface Column {
  start: number;
  stop: number;
  /** The op that a click selects: where a bad gradient began, or else the largest gradient. */
  op: number;
  activation: number | null;
  gradient: number | null;
  bad: boolean;
}

/** A mask fills with the lowest float, which says nothing of the size of an activation. */
const MASK_FILL = 1e38;

/** The ops that have a gradient, pooled by their largest values into at most `most` columns. */
export function columnsOf(rows: Row[], most: number): Column[] {
  const ops = rows.flatMap(({ grad, absmax }, at) =>
    grad ? [{ at, grad, size: absmax != null && absmax < MASK_FILL ? absmax : null }] : [],
  );
  type Entry = (typeof ops)[number];
  const rank = ({ grad }: Entry) =>
    grad.began_here ? Infinity : grad.nonfinite ? Number.MAX_VALUE : (grad.norm ?? 0);
  const width = Math.max(1, Math.ceil(ops.length / most));
  return Array.from({ length: Math.ceil(ops.length / width) }, (_, column) => {
    const group = ops.slice(column * width, (column + 1) * width);
    const [start, stop] = [group[0]?.at ?? 0, (group.at(-1)?.at ?? 0) + 1];
    const sizes = group.flatMap(({ size }) => size ?? []);
    return {
      start,
      stop,
      op: group.reduce((best, entry) => (rank(entry) > rank(best) ? entry : best)).at,
      activation: sizes.length ? Math.max(...sizes) : null,
      gradient: largestNorm(rows, start, stop),
      bad: group.some(({ grad }) => grad.nonfinite || grad.began_here),
    };
  });
}

/** The runs of columns that lie in one numbered block, such as `h.6`, as landmarks of the plot. */
export function blocksOf(rows: Row[], columns: Column[]) {
  const blocks: { address: string; start: number; stop: number }[] = [];
  columns.forEach((column, at) => {
    const address = rows[column.op]?.module.match(/^(.*?\.)??\d+(?=\.|$)/)?.[0];
    const last = blocks.at(-1);
    if (last && last.address === address && last.stop === at) last.stop++;
    else if (address) blocks.push({ address, start: at, stop: at + 1 });
  });
  return blocks;
}

export function size(value: number | null | undefined): string {
  if (value == null) return "unknown";
  const plain = value === 0 || (value >= 1e-3 && value < 1e4);
  return plain ? String(Number(value.toPrecision(3))) : value.toExponential(1).replace("+", "");
}
