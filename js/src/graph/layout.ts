/**
 * Lays out one scope, given the layouts of the boxes that are open in it.
 *
 * dagre orders each row and gives the x of everything. Wires are then drawn straight through rows
 * and bend only in the gaps between them, so none can cross a node, however tall its neighbour is.
 * A tensor that enters or leaves gets a port on the border, which the scope around it wires to.
 */

import { layout as dagre, Graph } from "@dagrejs/dagre";
import type { Node, Scope } from "../generated/graph/schema";
import { type Link, linksOf, OUTSIDE, type Presence, rowsOf } from "./links";
import { HEADER, headerWidth, labelWidth, sizeOf } from "./measure";

const PADDING = 20;
const LABEL_HEIGHT = 17;
const ARROW_SPACING = 14;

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
}

export interface Wire {
  link: Link;
  path: string;
  /** Where the arrowhead and the shape go, if this wire has them. */
  tip?: [number, number];
  label?: [number, number];
}

interface Port {
  ops: number[];
  x: number;
}

export interface Layout {
  width: number;
  height: number;
  placed: Placed[];
  links: Link[];
  wires: Wire[];
  inlets: Port[];
  outlets: Port[];
}

/** A link with its x in each row from `top` on. Either end may fan out to several ports. */
interface Route {
  link: Link;
  top: number;
  starts: number[];
  through: number[];
  ends: number[];
  labelled: boolean;
}

export function layOut(
  box: Node,
  scope: Scope,
  presence: Presence[],
  inners: (Layout | undefined)[],
): Layout {
  const links = linksOf(scope, presence);
  const near = links.filter((link) => !link.far);
  const rows = rowsOf(scope.nodes, near);
  const placed = scope.nodes.flatMap((node, position): Placed[] => {
    const inner = inners[position];
    const labels = tensorsOf(near, position).map((link) => labelWidth(link.edge.label));
    const { width, height } = inner ?? sizeOf(node, sum(labels));
    const shown = presence[position] === "shown";
    return shown ? [{ node, position, inner, x: 0, y: 0, width, height }] : [];
  });
  const last = Math.max(0, ...placed.map(({ position }) => rows[position] ?? 0)) + 1;
  const { routes, width } = arrange(box, placed, near, rows, last);
  for (const each of placed) attach(each, routes);

  const { tops, bottoms } = stack(placed, routes, rows, last);
  const at = new Map(placed.map((each) => [each.position, each]));
  const wires = routes.map((route): Wire => {
    const { link, top, starts, through, ends } = route;
    const [from, to] = [at.get(link.from), at.get(link.to)];
    const startY = from ? from.y + from.height : 0;
    const endY = to ? to.y : (tops[last] ?? 0);
    const stops = [starts, ...through.map((x) => [x]), ends];
    let path = starts.map((x) => `M${x},${startY}V${bottoms[top]}`).join("");
    stops.slice(1).forEach((xs, step) => {
      const row = top + step + 1;
      const [y0, y1] = [bottoms[row - 1] ?? 0, tops[row] ?? 0];
      const down = xs === ends ? endY : bottoms[row];
      for (const x0 of stops[step] ?? []) {
        for (const x1 of xs) path += `M${x0},${y0}${bend(x0, y0, x1, y1 - 5)}V${down}`;
      }
    });
    return {
      link,
      path,
      tip: to && !to.inner ? [ends[0] ?? 0, endY] : undefined,
      label: route.labelled ? [starts[0] ?? 0, startY + LABEL_HEIGHT - 4] : undefined,
    };
  });
  const ports = (end: "from" | "to") =>
    routes
      .filter(({ link }) => link[end] === OUTSIDE)
      .map(({ link, starts, ends }) => ({
        ops: end === "from" ? link.sent : link.edge.ops,
        x: (end === "from" ? starts : ends)[0] ?? 0,
      }));
  const height = tops[last] ?? 0;
  return { width, height, placed, links, wires, inlets: ports("from"), outlets: ports("to") };
}

/** Sets the x of every node, and routes each link between the centres of its ends. */
function arrange(box: Node, placed: Placed[], links: Link[], rows: number[], last: number) {
  const graph = new Graph({ multigraph: true }).setGraph({ nodesep: 30, edgesep: 14 });
  const ends = links.map(({ from, to, sent, edge }) => ({
    v: from === OUTSIDE ? `in${sent[0]}` : `n${from}`,
    w: to === OUTSIDE ? `out${edge.ops[0]}` : `n${to}`,
    top: rows[from] ?? 0,
    bottom: rows[to] ?? last,
  }));
  // Everything on top hangs from one point, which makes dagre's rows the same as ours.
  graph.setNode("hook", { width: 0, height: 0 });
  for (const { position, width } of placed) {
    graph.setNode(`n${position}`, { width, height: 1 });
    const hangs = rows[position] === 1 && !links.some(({ to }) => to === position);
    if (hangs) graph.setEdge("hook", `n${position}`, { minlen: 2 });
  }
  ends.forEach(({ v, w, top, bottom }, index) => {
    for (const port of [v, w])
      if (!graph.hasNode(port)) graph.setNode(port, { width: 1, height: 1 });
    if (top === 0) graph.setEdge("hook", v, {});
    graph.setEdge(v, w, { minlen: bottom - top }, `e${index}`);
  });
  dagre(graph);

  const xOf = (id: string): number => graph.node(id).x;
  const columns = ends.map(({ v, w }, index): number[] => {
    // dagre adds a point in every row and in every gap; the first and last are on the nodes.
    const points: { x: number }[] = graph.edge(v, w, `e${index}`).points.slice(1, -1);
    return [xOf(v), ...points.filter((_, at) => at % 2).map(({ x }) => x), xOf(w)];
  });
  for (const each of placed) each.x = xOf(`n${each.position}`) - each.width / 2;
  const xs = [...placed.flatMap(({ x, width }) => [x, x + width]), ...columns.flat()];
  const [left, right] = xs.length ? [Math.min(...xs), Math.max(...xs)] : [0, 0];
  // Wires come in through the header, so they have to clear the title.
  const inlets = columns.filter((_, index) => ends[index]?.top === 0).map(([x = 0]) => x - left);
  const title = headerWidth(box);
  const margin = Math.max(PADDING, title - Math.min(...inlets), (title + 24 - right + left) / 2);
  const shift = (x: number) => Math.round(x - left + margin);
  for (const each of placed) each.x = shift(each.x);
  const routes = links.map((link, index): Route => {
    const xs = (columns[index] ?? []).map(shift);
    const [starts, through, last] = [xs.slice(0, 1), xs.slice(1, -1), xs.slice(-1)];
    return { link, top: ends[index]?.top ?? 0, starts, through, ends: last, labelled: false };
  });
  return { routes, width: Math.round(right - left + 2 * margin) };
}

/** Moves the ends of a node's routes from its centre to its ports, or spreads them out. */
function attach({ position, x, width, inner }: Placed, routes: Route[]): void {
  const leaving = routes.filter(({ link }) => link.from === position);
  const arriving = routes.filter(({ link }) => link.to === position);
  if (inner) {
    const portsFor = (ports: Port[], ops: number[]) => {
      const found = ports.filter((port) => port.ops.some((op) => ops.includes(op)));
      return found.length ? [...new Set(found.map((port) => x + port.x))] : [x + width - 40];
    };
    for (const route of leaving) route.starts = portsFor(inner.outlets, route.link.sent);
    for (const route of arriving) route.ends = portsFor(inner.inlets, route.link.edge.ops);
    return;
  }
  const next = (route: Route) => route.through[0] ?? route.ends[0] ?? 0;
  const links = leaving.sort((a, b) => next(a) - next(b)).map(({ link }) => link);
  const tensors = tensorsOf(links, position);
  let cursor = x + (width - sum(tensors.map(({ edge }) => labelWidth(edge.label)))) / 2;
  for (const tensor of tensors) {
    const room = labelWidth(tensor.edge.label);
    for (const route of leaving.filter(({ link }) => sameTensor(link, tensor))) {
      route.starts = [Math.round(cursor + room / 2)];
      route.labelled = route.link === tensor;
    }
    cursor += room;
  }
  const previous = (route: Route) => route.through.at(-1) ?? route.starts[0] ?? 0;
  const spacing = Math.min(ARROW_SPACING, (width - 20) / arriving.length);
  arriving.sort((a, b) => previous(a) - previous(b));
  arriving.forEach((route, order) => {
    // Straight down where the node is wide enough, but never past a neighbour's place.
    const floor = order ? (arriving[order - 1]?.ends[0] ?? 0) + spacing : x + 16;
    const ceiling = x + width - 16 - spacing * (arriving.length - 1 - order);
    route.ends = [Math.round(Math.min(ceiling, Math.max(floor, previous(route))))];
  });
}

/** Sets the y of every node. A gap is as tall as its labels and its widest bend need. */
function stack(placed: Placed[], routes: Route[], rows: number[], last: number) {
  const sideways = new Array<number>(last + 1).fill(0);
  for (const { top, starts, through, ends } of routes) {
    const xs = [starts[0] ?? 0, ...through, ends[0] ?? 0];
    xs.slice(1).forEach((x, step) => {
      const row = top + step + 1;
      sideways[row] = Math.max(sideways[row] ?? 0, Math.abs(x - (xs[step] ?? 0)));
    });
  }
  const [tops, bottoms] = [[0], [HEADER - 8]];
  for (let row = 1; row <= last; row++) {
    const top = Math.round(
      (bottoms.at(-1) ?? 0) + 11 + Math.min(30, 1.3 * (sideways[row] ?? 0) ** 0.5),
    );
    let bottom = top;
    for (const each of placed.filter(({ position }) => rows[position] === row)) {
      each.y = top;
      bottom = Math.max(bottom, top + each.height + (each.inner ? 6 : LABEL_HEIGHT));
    }
    tops.push(top);
    bottoms.push(bottom);
  }
  return { tops, bottoms };
}

function bend(x0: number, y0: number, x1: number, y1: number): string {
  const middle = (y0 + y1) / 2;
  return x0 === x1 ? "" : `C${x0},${middle + 4} ${x1},${middle - 4} ${x1},${y1}`;
}

const sum = (values: number[]) => values.reduce((total, value) => total + value, 0);

const sameTensor = (a: Link, b: Link) =>
  a.edge.ops[0] === b.edge.ops[0] && a.edge.label === b.edge.label;

/** One link for each different tensor that leaves a node. */
function tensorsOf(links: Link[], position: number): Link[] {
  const leaving = links.filter(({ from }) => from === position);
  return leaving.filter((link) => leaving.find((other) => sameTensor(link, other)) === link);
}
