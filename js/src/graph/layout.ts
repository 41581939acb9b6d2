/**
 * Lays out one scope, given the layouts of the boxes that are open in it.
 *
 * Wires run straight through rows and bend only in the gaps between them, so none can cross a
 * node, however tall its neighbour is. A tensor that enters or leaves gets a port on the border,
 * which the scope around it wires to.
 */

import type { Node, Scope } from "../generated/graph/schema";
import { type Link, linksOf, OUTSIDE, type Presence, rowsOf, weightsOf } from "./links";
import { clip, HEADER, headerWidth, labelWidth, sizeOf } from "./measure";
import { type Cell, type Pin, type Step, straighten, untangle, xOf } from "./rows";

const PADDING = 22;
const LABEL_HEIGHT = 18;
const ARROW_SPACING = 14;
const STUB = 15;

export type Point = [x: number, y: number];

export interface Rect {
  x: number;
  y: number;
  width: number;
  height: number;
}

export interface Placed extends Rect {
  node: Node;
  position: number;
  inner?: Layout;
  asides?: Aside[];
}

/** Says, beside a stub, where far links come from or go to. It is placed from its node's corner. */
interface Aside {
  text: string;
  x: number;
  y: number;
  left: boolean;
}

export interface Wire {
  link: Link;
  path: string;
  tip?: Point;
  label?: Point;
  /** The whole of a far link, whose `path` is only a stub at each end. */
  whole?: string;
}

interface Port {
  ops: number[];
  x: number;
}

export interface Layout {
  width: number;
  height: number;
  placed: Placed[];
  wires: Wire[];
  inlets: Port[];
  outlets: Port[];
}

/** A link with a pin in each row that it touches. */
interface Route {
  link: Link;
  start: Pin;
  through: Pin[];
  end: Pin;
  labelled?: boolean;
}

const pinsOf = ({ start, through, end }: Route) => [start, ...through, end];

export function layOut(
  box: Node,
  scope: Scope,
  presence: Presence[],
  inners: (Layout | undefined)[],
): Layout {
  const links = linksOf(scope, presence);
  const near = links.filter((link) => !link.far);
  const rows = rowsOf(scope.nodes, near);
  const placed = new Map<number, Placed & { cell: Cell }>();
  scope.nodes.forEach((node, position) => {
    if (presence[position] !== "shown") return;
    const inner = inners[position];
    const { width, height } = inner ?? sizeOf(node, labelsWidth(tensorsOf(near, position)));
    const asides = asidesOf(scope, links, { node, position, inner, x: 0, y: 0, width, height });
    const margin = inner ? 0 : Math.max(0, ...asides.map(({ text }) => labelWidth(text)));
    const cell = { row: rows[position] ?? 0, width: width + 2 * margin, x: position };
    placed.set(position, { node, position, inner, asides, x: 0, y: 0, width, height, cell });
  });
  const nodes = [...placed.values()];
  const last = Math.max(0, ...nodes.map(({ cell }) => cell.row)) + 1;

  const ports = new Map<string, Cell>();
  const pinAt = (position: number, side: "inlets" | "outlets", ops: number[]): Pin => {
    const each = placed.get(position);
    if (each) {
      const [x = each.width / 2] = portsOf(each, side, ops);
      return { cell: each.cell, offset: x - each.width / 2 };
    }
    const [key, row] = [`${side}${ops[0]}`, side === "outlets" ? 0 : last];
    const cell = ports.get(key) ?? { row, width: 0, x: ops[0] ?? 0 };
    ports.set(key, cell);
    return { cell, offset: 0 };
  };
  const routes = near.map((link): Route => {
    const start = pinAt(link.from, "outlets", link.sent);
    const end = pinAt(link.to, "inlets", link.edge.ops);
    const through = Array.from({ length: end.cell.row - start.cell.row - 1 }, (_, step) => ({
      cell: { row: start.cell.row + step + 1, width: 0, x: scope.nodes.length },
      offset: 0,
    }));
    return { link, start, through, end };
  });
  const cells = [...new Set([...nodes, ...routes.flatMap(pinsOf)].map(({ cell }) => cell))];
  const steps = stepsOf(routes, weightsOf(scope.nodes, near));
  const closed = nodes.filter(({ inner }) => !inner);
  untangle(cells, steps);
  for (const each of closed) spreadLabels(each.position, routes);
  straighten(cells, steps);
  const width = frame(box, cells);
  for (const each of nodes) each.x = each.cell.x - each.width / 2;
  for (const each of closed) spreadArrows(each, routes);
  const bands = stack(box, nodes, steps, last);
  const height = bands[last]?.top ?? 0;

  const wires = routes.map((route) => wireOf(route, placed, bands));
  for (const link of links) if (link.far) wires.push(stubsOf(link, placed, width, height));
  const inlets = routes.filter(({ link }) => link.from === OUTSIDE);
  const outlets = routes.filter(({ link }) => link.to === OUTSIDE);
  return {
    width,
    height,
    placed: nodes,
    wires,
    inlets: inlets.map(({ link, start }) => ({ ops: link.sent, x: xOf(start) })),
    outlets: outlets.map(({ link, end }) => ({ ops: link.edge.ops, x: xOf(end) })),
  };
}

function asidesOf(scope: Scope, links: Link[], at: Placed): Aside[] {
  const { position, inner, width, height } = at;
  const arriving = links.filter(({ far, to }) => far && to === position);
  const leaving = links.filter(({ far, from }) => far && from === position);
  const named = (own: Link[], end: "from" | "to") => {
    const names = new Set(own.map((link) => scope.nodes[link[end]]?.title ?? link.outside));
    return clip([...names][0] ?? "") + (names.size > 1 ? ` +${names.size - 1}` : "");
  };
  let asides = [
    { text: named(arriving, "from"), x: -STUB, y: height / 2, left: true },
    { text: named(leaving, "to"), x: width + STUB, y: height / 2, left: false },
  ];
  if (inner) {
    // The text goes on the side that faces away from the other wires.
    const xs = arriving.flatMap(({ edge }) => portsOf(at, "inlets", edge.ops));
    const left = inner.inlets.every(({ x }) => x >= Math.min(...xs));
    const text = named(arriving, "from");
    const x = left ? Math.min(...xs) - 7 : Math.max(...xs) + 7;
    asides = x + (left ? 0 : labelWidth(text)) < width ? [{ text, x, y: -8, left }] : [];
  }
  return asides.filter(({ text }) => text);
}

/** Where these tensors cross the border of an open box, from its left side. */
function portsOf({ inner }: Placed, side: "inlets" | "outlets", ops: number[]): number[] {
  if (!inner) return [];
  const found = inner[side].filter((port) => port.ops.some((op) => ops.includes(op)));
  return found.length ? [...new Set(found.map(({ x }) => x))] : [inner.width - PADDING / 2];
}

function stepsOf(routes: Route[], weights: number[]): Step[] {
  return routes.flatMap((route, at) =>
    [...route.through, route.end].map((bottom, step) => {
      const top = route.through[step - 1] ?? route.start;
      // A long wire that wobbles looks worse than any bend at a node.
      const passing = !top.cell.width && !bottom.cell.width && step > 0 && bottom !== route.end;
      return { top, bottom, weight: passing ? Number.MAX_SAFE_INTEGER : (weights[at] ?? 0) };
    }),
  );
}

/** Gives each tensor that leaves a node its own exit, with room for its shape. */
function spreadLabels(position: number, routes: Route[]): void {
  const next = ({ through, end }: Route) => xOf(through[0] ?? end);
  const leaving = routes.filter(({ link }) => link.from === position);
  const links = leaving.sort((a, b) => next(a) - next(b)).map(({ link }) => link);
  const tensors = tensorsOf(links, position);
  for (const route of leaving) {
    const at = tensors.findIndex((tensor) => sameTensor(tensor, route.link));
    const [before, after] = [tensors.slice(0, at), tensors.slice(at + 1)];
    route.start.offset = Math.round((labelsWidth(before) - labelsWidth(after)) / 2);
    route.labelled = tensors[at] === route.link;
  }
}

/** Brings wires straight down where the node is wide enough, but never past a neighbour. */
function spreadArrows({ position, x, width }: Placed, routes: Route[]): void {
  const previous = ({ through, start }: Route) => xOf(through.at(-1) ?? start);
  const arriving = routes.filter(({ link }) => link.to === position);
  const spacing = Math.min(ARROW_SPACING, (width - 32) / arriving.length);
  let floor = x + 16;
  for (const [order, route] of arriving.sort((a, b) => previous(a) - previous(b)).entries()) {
    const ceiling = x + width - 16 - spacing * (arriving.length - 1 - order);
    const tip = Math.round(Math.min(ceiling, Math.max(floor, previous(route))));
    route.end.offset = tip - route.end.cell.x;
    floor = tip + spacing;
  }
}

/** Shifts the cells into their box and returns its width. Wires come in clear of the title. */
function frame(box: Node, cells: Cell[]): number {
  const title = headerWidth(box);
  const inlets = cells.filter(({ row }) => !row).map(({ x }) => x);
  const first = Math.min(...cells.map(({ x, width }) => x - width / 2)) - PADDING;
  const last = Math.max(...cells.map(({ x, width }) => x + width / 2)) + PADDING;
  const left = Math.min(first, ...inlets.map((x) => x - title));
  // The room that the title takes on the left is matched on the right, which centres a chain.
  const right = Math.max(last, Math.min(last + first - left, Math.max(...inlets) + title));
  const width = 2 * Math.ceil(Math.max(right - left || 0, title + PADDING) / 2);
  for (const cell of cells) cell.x = Math.round(cell.x + (width - left - right) / 2);
  return width;
}

type Band = { top: number; bottom: number };

/** Sets the y of every node. A gap is as tall as its labels and its widest bend need. */
function stack(box: Node, nodes: (Placed & { cell: Cell })[], steps: Step[], last: number): Band[] {
  const bands = [{ top: 0, bottom: box.key ? HEADER - 8 : 0 }];
  for (let row = 1; row <= last; row++) {
    const arriving = steps.filter(({ bottom }) => bottom.cell.row === row);
    const slant = Math.max(0, ...arriving.map((it) => Math.abs(xOf(it.top) - xOf(it.bottom))));
    const top = Math.round((bands.at(-1)?.bottom ?? 0) + 11 + Math.min(30, 1.5 * slant ** 0.5));
    let bottom = top;
    for (const each of nodes.filter(({ cell }) => cell.row === row)) {
      each.y = top;
      bottom = Math.max(bottom, top + each.height + (each.inner ? 6 : LABEL_HEIGHT));
    }
    bands.push({ top, bottom });
  }
  return bands;
}

function wireOf(route: Route, placed: Map<number, Placed>, bands: Band[]): Wire {
  const { link, start, through, end } = route;
  const [from, to] = [placed.get(link.from), placed.get(link.to)];
  const band = (step: number) => bands[start.cell.row + step] ?? { top: 0, bottom: 0 };
  // A bundle fans out to every port that an open box has for its tensors.
  const fan = (pin: Pin, at: Placed | undefined, side: "inlets" | "outlets", ops: number[]) =>
    at?.inner ? portsOf(at, side, ops).map((x) => at.x + x) : [xOf(pin)];
  const starts = fan(start, from, "outlets", link.sent);
  const stops = [
    starts,
    ...through.map((pin) => [xOf(pin)]),
    fan(end, to, "inlets", link.edge.ops),
  ];
  const [startY, endY] = [from ? from.y + from.height : 0, band(through.length + 1).top];
  // Under a closed node the line breaks off, to leave room for the shape.
  const gap = from && !from.inner ? `v3m0,${LABEL_HEIGHT - 4}` : "";
  let path = starts.map((x) => `M${x},${startY}${gap}V${band(0).bottom}`).join("");
  stops.slice(1).forEach((xs, step) => {
    const [y0, y1] = [band(step).bottom, band(step + 1).top - 5];
    const down = step === through.length ? endY : band(step + 1).bottom;
    const middle = (y0 + y1) / 2;
    for (const x0 of stops[step] ?? []) {
      for (const x1 of xs) {
        const bend = x0 === x1 ? "" : `C${x0},${middle + 4} ${x1},${middle - 4} ${x1},${y1}`;
        path += `M${x0},${y0}${bend}V${down}`;
      }
    }
  });
  return {
    link,
    path,
    tip: to && !to.inner ? [xOf(end), endY] : undefined,
    label: route.labelled ? [xOf(start), startY + LABEL_HEIGHT - 4] : undefined,
  };
}

/** A short line with a ring: beside a closed node, or at the port of an open box. */
function stubsOf(link: Link, placed: Map<number, Placed>, width: number, height: number): Wire {
  let path = "";
  const stub = (at: Placed | undefined, sign: 1 | -1, ops: number[]): Point => {
    if (!at) return sign > 0 ? [width - PADDING / 2, 0] : [width - PADDING / 2, height];
    const ports = portsOf(at, sign > 0 ? "outlets" : "inlets", ops);
    const side = Number(sign > 0);
    const [dx, dy] = at.inner ? [0, sign] : [sign, 0];
    const xs = (at.inner ? ports : [side * at.width]).map((x) => at.x + x);
    const y = at.y + at.height * (at.inner ? side : 0.5);
    const ring = `a2.5,2.5 0 1 0 ${5 * dx},${5 * dy}a2.5,2.5 0 1 0 ${-5 * dx},${-5 * dy}`;
    // Where an open box has no port for it, the stub is inside, at the op itself.
    const inside = at.inner && ports[0] === at.width - PADDING / 2;
    for (const x of inside ? [] : xs) path += `M${x},${y}l${6 * dx},${6 * dy}${ring}`;
    return [(xs[0] ?? 0) + 11 * dx, y + 11 * dy];
  };
  const [x0, y0] = stub(placed.get(link.from), 1, link.sent);
  const [x1, y1] = stub(placed.get(link.to), -1, link.edge.ops);
  const [out, back] = [link.from === OUTSIDE ? 0 : 40, link.to === OUTSIDE ? 0 : 40];
  const whole = `M${x0},${y0}C${x0 + out},${y0 + 30} ${x1 - back},${y1 - 30} ${x1},${y1}`;
  return { link, path, whole };
}

const labelsWidth = (links: Link[]) => links.reduce((sum, { label }) => sum + labelWidth(label), 0);

const sameTensor = (a: Link, b: Link) => a.sent[0] === b.sent[0] && a.label === b.label;

/** One link for each different tensor that leaves a node. */
function tensorsOf(links: Link[], position: number): Link[] {
  const leaving = links.filter(({ from }) => from === position);
  return leaving.filter((link) => leaving.find((other) => sameTensor(link, other)) === link);
}
