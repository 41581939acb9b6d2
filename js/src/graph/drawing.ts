/** Nests the layouts of the open scopes into one picture, redoing only those that changed. */

import type { Node, Place, Scope } from "../generated/graph/schema";
import { type Layout, layOut, type Placed, type Rect } from "./layout";
import type { Presence } from "./links";

/** A node at its place in the whole picture. */
export interface Shape extends Placed {
  parent?: Shape;
  depth: number;
}

export interface Drawing extends Rect {
  /** Outermost first. The first is the model itself, which has no border. */
  shapes: Shape[];
}

const laidOut = new WeakMap<Scope, { inputs: unknown[]; layout: Layout }>();

export function draw(
  root: Node,
  open: ReadonlyMap<string, Scope>,
  presenceOf: (node: Node) => Presence,
): Drawing {
  const layoutOf = (box: Node): Layout | undefined => {
    const scope = box.scope ? open.get(box.scope) : undefined;
    if (!scope) return;
    const presence = scope.nodes.map(presenceOf);
    const inners = scope.nodes.map(layoutOf);
    const inputs = [...presence, ...inners];
    const known = laidOut.get(scope);
    if (known?.inputs.every((input, index) => input === inputs[index])) return known.layout;
    const layout = layOut(box, scope, presence, inners);
    laidOut.set(scope, { inputs, layout });
    return layout;
  };
  const inner = layoutOf(root);
  const bounds = { x: 0, y: 0, width: inner?.width ?? 0, height: inner?.height ?? 0 };
  const shapes: Shape[] = [{ ...bounds, node: root, position: 0, inner, depth: 0 }];
  for (const parent of shapes) {
    for (const each of parent.inner?.placed ?? []) {
      const [x, y] = [parent.x + each.x, parent.y + each.y];
      shapes.push({ ...each, x, y, parent, depth: parent.depth + 1 });
    }
  }
  return { ...bounds, shapes };
}

export function placeOf({ kind, key, start, stop, scope, call }: Node): Place {
  if (!scope) return { kind: "op", index: start, key, start, stop };
  return { kind: kind === "module" ? "call" : "group", index: call ?? start, key, start, stop };
}

export const holds = (outer: Node | Place, inner: Node | Place) =>
  outer.start <= inner.start && inner.stop <= outer.stop && inner.start < inner.stop;

/** The shape that is this place, or else the innermost one that holds it. */
export function shapeFor({ shapes }: Drawing, place: Place): Shape | undefined {
  const around = shapes.filter(({ node, depth }) => depth && holds(node, place));
  return around.find(({ node }) => node.key === place.key) ?? around.at(-1);
}

/** The closed node that an arrow key leads to: along an edge, or to the side. */
export function neighbour({ shapes }: Drawing, from: Shape, key: string): Shape | undefined {
  const closed = shapes.filter((shape) => !shape.inner && shape !== from);
  const centre = (shape: Shape) => shape.x + shape.width / 2;
  let found: (Shape | undefined)[];
  if (key === "ArrowLeft" || key === "ArrowRight") {
    const sign = key === "ArrowLeft" ? -1 : 1;
    found = closed.filter((shape) => sign * (centre(shape) - centre(from)) > from.width / 2);
  } else {
    const down = key === "ArrowDown";
    const inOrder = closed.sort((a, b) => a.node.start - b.node.start);
    // The op at the other end may be hidden; the next one that shows is then close enough.
    found = (from.parent?.inner?.wires ?? [])
      .map(({ link }) => link)
      .filter((link) => (down ? link.from : link.to) === from.position)
      .map(({ edge, sent: [op = 0] }) =>
        down
          ? inOrder.find(({ node }) => node.stop > edge.consumer)
          : inOrder.findLast(({ node }) => node.start <= op),
      );
  }
  const distance = (shape: Shape) =>
    Math.hypot(centre(shape) - centre(from), 2 * (shape.y - from.y));
  return found.filter((shape) => !!shape).sort((a, b) => distance(a) - distance(b))[0];
}
