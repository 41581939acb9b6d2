/** What is left of a scope's edges when some of its nodes are hidden. */

import type { Edge, Node, Scope } from "../generated/graph/schema";

export const OUTSIDE = -1;

/** A bridged node hands its edges on; a dropped one takes them with it. */
export type Presence = "shown" | "bridged" | "dropped";

export interface Link {
  from: number;
  to: number;
  /** The edge that arrives. */
  edge: Edge;
  /** The ops that `from` sends, which are not those of `edge` when nodes were bridged. */
  sent: number[];
  label: string;
  far: boolean;
  outside: string;
}

export function linksOf(scope: Scope, presence: Presence[]): Link[] {
  const state = (position: number) => presence[position] ?? "shown";
  const links: Link[] = [];
  for (const edge of scope.edges) {
    let first: Edge | undefined = edge;
    let far = !!edge.far;
    // A bridged node has one operand, so there is one way back.
    while (first && state(first.source) === "bridged") {
      const through: number = first.source;
      first = scope.edges.find(({ target }) => target === through);
      far ||= !!first?.far;
    }
    if (first && state(first.source) === "shown" && state(edge.target) === "shown") {
      links.push({
        from: first.source,
        to: edge.target,
        edge,
        sent: first.ops,
        label: first.label,
        far,
        outside: first.outside ?? edge.outside ?? "",
      });
    }
  }
  return links;
}

/** The row of each node, from 1: below what feeds it, and otherwise close to what it feeds. */
export function rowsOf(nodes: Node[], links: Link[]): number[] {
  const rows = nodes.map(() => 1);
  const row = (position: number) => rows[position] ?? 0;
  const into = (position: number) => links.filter(({ to }) => to === position);
  // Nodes are in execution order, so one pass each way is enough.
  for (const position of rows.keys()) {
    rows[position] = 1 + Math.max(0, ...into(position).map(({ from }) => row(from)));
  }
  for (const position of [...rows.keys()].reverse()) {
    const onward = links.filter(({ from, to }) => from === position && to !== OUTSIDE);
    if (onward.length && onward.length >= into(position).length) {
      rows[position] = Math.min(...onward.map(({ to }) => row(to))) - 1;
    }
  }
  return rows;
}

/** For each link, the ops on the longest path through it. The heaviest path is the backbone. */
export function weightsOf(nodes: Node[], links: Link[]): number[] {
  const longest = (near: "from" | "to", far: "from" | "to", order: [number, Node][]) => {
    const ops = new Map<number, number>();
    for (const [position, { start, stop, params }] of order) {
      const before = links.filter((link) => link[near] === position).map((link) => link[far]);
      const own = stop - start + (params ? 1 : 0);
      ops.set(position, own + Math.max(0, ...before.map((other) => ops.get(other) ?? 0)));
    }
    return ops;
  };
  const above = longest("to", "from", [...nodes.entries()]);
  const below = longest("from", "to", [...nodes.entries()].reverse());
  return links.map(({ from, to }) => (above.get(from) ?? 0) + (below.get(to) ?? 0));
}
