/**
 * Places cells along their rows so that the wires between rows cross little and run straight.
 *
 * This is the middle of a layered layout. It is our own because a wire meets an open box at a port,
 * often far from its centre, and the layout libraries that are small enough know only centres.
 */

/** A node, a port, or a wire on its way through a row. `x` is its centre. */
export interface Cell {
  row: number;
  width: number;
  x: number;
}

/** Where a wire meets a cell, from the cell's centre. */
export interface Pin {
  cell: Cell;
  offset: number;
}

/** A wire's step from one row to the next. Heavier steps are made straight first. */
export interface Step {
  top: Pin;
  bottom: Pin;
  weight: number;
}

const SWEEPS = 6;
const SETTLING_PASSES = 8;
const [NODE_GAP, WIRE_GAP] = [32, 14];

export const xOf = ({ cell, offset }: Pin) => cell.x + offset;
const slant = ({ top, bottom }: Step) => xOf(bottom) - xOf(top);
const mean = (values: number[]) => values.reduce((sum, value) => sum + value, 0) / values.length;
const distance = (a: Cell, b: Cell) =>
  (a.width + b.width) / 2 + (a.width && b.width ? NODE_GAP : a.width || b.width ? 20 : WIRE_GAP);

function grouped<T, K>(items: T[], key: (item: T) => K): Map<K, T[]> {
  const groups = new Map<K, T[]>();
  for (const item of items) groups.get(key(item))?.push(item) ?? groups.set(key(item), [item]);
  return groups;
}

function rowsOf(cells: Cell[]): Cell[][] {
  const sorted = cells.toSorted((a, b) => a.row - b.row || a.x - b.x);
  return [...grouped(sorted, (cell) => cell.row).values()];
}

/** Spaces a row out in its present order, about its present middle. */
function spread(row: Cell[]): void {
  const middle = mean(row.map(({ x }) => x));
  row.forEach((cell, at) => {
    const previous = row[at - 1];
    cell.x = previous ? previous.x + distance(previous, cell) : 0;
  });
  const shift = middle - mean(row.map(({ x }) => x));
  for (const cell of row) cell.x += shift;
}

/** Sorts each row by where its neighbours are, down and up, and keeps the least tangled result. */
export function untangle(cells: Cell[], steps: Step[]): void {
  const rows = rowsOf(cells);
  const gaps = [...grouped(steps, (step) => step.top.cell.row).values()];
  const arriving = grouped(steps, (step) => step.bottom.cell);
  const leaving = grouped(steps, (step) => step.top.cell);
  const cross = (a: Step, b: Step) => xOf(a.top) < xOf(b.top) && xOf(a.bottom) > xOf(b.bottom);
  let best = { crossings: Infinity, xs: [] as number[] };
  rows.forEach(spread);
  for (let sweep = 0; sweep < SWEEPS && best.crossings; sweep++) {
    const down = sweep % 2 === 0;
    for (const row of down ? rows : rows.toReversed()) {
      for (const cell of row) {
        const pulls = (down ? arriving : leaving).get(cell)?.map(slant);
        if (pulls) cell.x += down ? -mean(pulls) : mean(pulls);
      }
      spread(row.sort((a, b) => Math.round(a.x - b.x)));
    }
    const crossings = gaps.flatMap((gap) => gap.flatMap((a) => gap.filter((b) => cross(a, b))));
    if (crossings.length < best.crossings) {
      best = { crossings: crossings.length, xs: cells.map(({ x }) => x) };
    }
  }
  cells.forEach((cell, at) => {
    cell.x = best.xs[at] ?? 0;
  });
}

/** Joins cells into upright columns along the heaviest steps, then packs the columns together. */
export function straighten(cells: Cell[], steps: Step[]): void {
  const neighbours = rowsOf(cells).flatMap((row) =>
    row.slice(1).map((right, at) => ({ left: row[at] as Cell, right })),
  );
  const upright: Step[] = [];
  // Steps that share a cell or cross each other cannot both be upright.
  const clash = (a: Step, b: Step) =>
    a.top.cell.row === b.top.cell.row &&
    (a.top.cell.x - b.top.cell.x) * (a.bottom.cell.x - b.bottom.cell.x) <= 0;
  const byWeight = (a: Step, b: Step) =>
    b.weight - a.weight || Math.abs(slant(a)) - Math.abs(slant(b));
  for (const step of steps.toSorted(byWeight)) {
    if (!upright.some((other) => clash(step, other))) upright.push(step);
  }
  const heads = new Map<Cell, Cell>();
  const headOf = (cell: Cell) => heads.get(cell) ?? cell;
  for (const { top, bottom } of upright.sort((a, b) => a.top.cell.row - b.top.cell.row)) {
    heads.set(bottom.cell, headOf(top.cell));
    bottom.cell.x = xOf(top) - bottom.offset;
  }
  const columns = grouped(cells, headOf);
  const move = (head: Cell, by: number) => {
    for (const cell of columns.get(head) ?? []) cell.x += by;
  };
  const slack = ({ left, right }: { left: Cell; right: Cell }) =>
    right.x - left.x - distance(left, right);
  const onLeft = grouped(neighbours, ({ right }) => headOf(right));
  const onRight = grouped(neighbours, ({ left }) => headOf(left));
  const room = (side: typeof onLeft, head: Cell) => Math.min(...(side.get(head) ?? []).map(slack));

  // Columns never cross, so each can be pushed up against those on its left, taken first.
  const packed = new Set<Cell>();
  const pack = (head: Cell) => {
    if (packed.has(head)) return;
    packed.add(head);
    for (const { left } of onLeft.get(head) ?? []) pack(headOf(left));
    move(head, onLeft.has(head) ? -room(onLeft, head) : -head.x);
  };
  for (const head of columns.keys()) pack(head);

  const slanted = steps.filter(({ top, bottom }) => headOf(top.cell) !== headOf(bottom.cell));
  const leaving = grouped(slanted, ({ top }) => headOf(top.cell));
  const arriving = grouped(slanted, ({ bottom }) => headOf(bottom.cell));
  for (let pass = 0; pass < SETTLING_PASSES; pass++) {
    for (const head of pass % 2 ? packed : [...packed].reverse()) {
      const pulls = (leaving.get(head) ?? []).map(slant);
      pulls.push(...(arriving.get(head) ?? []).map((step) => -slant(step)));
      const pull = pulls.length ? mean(pulls) : 0;
      move(head, Math.max(-room(onLeft, head), Math.min(room(onRight, head), pull)));
    }
  }
}
