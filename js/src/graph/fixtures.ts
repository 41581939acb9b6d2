/** Scopes for tests, in which each node is one op and each op has its position as its index. */

import { vi } from "vitest";
import type { Edge, Node, Scope } from "../generated/graph/schema";

// Node has no canvas to measure text with.
vi.stubGlobal(
  "OffscreenCanvas",
  class {
    getContext = () => ({ measureText: (text: string) => ({ width: 7 * text.length }) });
  },
);

export function op(index: number, fields: Partial<Node> = {}): Node {
  const key = `op_${index}`;
  return { kind: "op", key, title: key, subtitle: "", start: index, stop: index + 1, ...fields };
}

export function edge(source: number, target: number, fields: Partial<Edge> = {}): Edge {
  return { source, target, ops: [source], consumer: target, label: `${source}×8`, ...fields };
}

export const box = (scope: string, start: number, stop: number, call = 0) =>
  op(start, { kind: "module", key: scope === "0" ? "" : `box_${scope}`, scope, stop, call });

/** op_0, then a module of op_1 (a view) and op_2, then op_3, which also reads op_0. */
export const NESTED: [Scope, Scope] = [
  {
    id: "0",
    nodes: [op(0), box("1", 1, 3, 1), op(3)],
    edges: [edge(0, 1), edge(1, 2, { ops: [2], consumer: 3 }), edge(0, 2, { consumer: 3 })],
  },
  {
    id: "1",
    nodes: [op(1, { plumbing: true }), op(2)],
    edges: [
      edge(-1, 0, { ops: [0], consumer: 1, label: "0×8" }),
      edge(0, 1, { ops: [1], consumer: 2, label: "1×8" }),
      edge(1, -1, { ops: [2], consumer: 3 }),
    ],
  },
];
