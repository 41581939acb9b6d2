import { expect, test } from "vitest";
import type { Scope } from "../generated/graph/schema";
import { Camera, contains } from "./camera";
import { draw, neighbour, type Shape } from "./drawing";
import { box, edge, NESTED, op } from "./fixtures";
import type { Rect } from "./layout";
import { linksOf } from "./links";

const drawn = (...scopes: Scope[]) =>
  draw(box("0", 0, 99), new Map(scopes.map((scope) => [scope.id, scope])), () => "shown");

const overlap = (a: Rect, b: Rect) =>
  a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height;

function randomScope(seed: number): Scope {
  let state = seed;
  const below = (limit: number) => {
    state = (state * 48271) % 2147483647;
    return state % limit;
  };
  const nodes = Array.from({ length: 2 + below(30) }, (_, index) =>
    op(index, { title: "x".repeat(1 + below(30)), subtitle: below(2) ? "Linear" : "" }),
  );
  const edges = nodes.slice(1).flatMap(({ start }) => {
    const sources = new Set(Array.from({ length: below(4) }, () => below(start)));
    return [...sources].map((source) => edge(source, start, { far: !below(8) }));
  });
  return { id: "0", nodes, edges };
}

test("in any graph nodes lie apart, and wires run down without crossing a node", () => {
  let verticals = 0;
  for (let seed = 1; seed <= 100; seed++) {
    const drawing = drawn(randomScope(seed));
    const [root, ...nodes] = drawing.shapes;
    expect(nodes.filter((node) => !contains(drawing, node))).toEqual([]);
    expect(nodes.filter((a) => nodes.some((b) => a !== b && overlap(a, b)))).toEqual([]);
    for (const { link, path, tip } of root?.inner?.wires.filter(({ whole }) => !whole) ?? []) {
      const [from, to] = [nodes[link.from], nodes[link.to]] as [Shape, Shape];
      expect(to.y).toBeGreaterThan(from.y + from.height);
      expect(contains(to, { x: tip?.[0] ?? -1, y: tip?.[1] ?? -1, width: 0, height: 0 })).toBe(
        true,
      );
      for (const match of path.matchAll(/([\d.]+),([\d.]+)V([\d.]+)/g)) {
        const [x = 0, y = 0, end = 0] = match.slice(1).map(Number);
        expect(nodes.some((it) => overlap(it, { x, y, width: 0, height: end - y }))).toBe(false);
        verticals++;
      }
    }
  }
  expect(verticals).toBeGreaterThan(1000);
}, 60_000);

test("a wire meets an open box where the wire inside it begins", () => {
  const [root, , module, , first] = drawn(...NESTED).shapes as Shape[];
  const inlet = (module?.x ?? 0) + (module?.inner?.inlets[0]?.x ?? 0);
  expect(root?.inner?.wires[0]?.path).toMatch(new RegExp(`${inlet},[\\d.]+V${module?.y}$`));
  expect(contains(module as Shape, first as Shape)).toBe(true);
});

test("a far edge is named at both of its stubs", () => {
  const edges = [edge(0, 1), edge(1, 2), edge(0, 2, { far: true })];
  const { shapes } = drawn({ id: "0", nodes: [op(0), op(1), op(2)], edges });
  const names = shapes.slice(1).map(({ asides }) => asides?.map(({ text }) => text));
  expect(names).toEqual([["op_2"], [], ["op_0"]]);
});

test("a hidden view hands its edge on, and a dropped node takes its edges with it", () => {
  const ends = (presence: Parameters<typeof linksOf>[1]) =>
    linksOf(NESTED[1], presence).map(({ from, to, label }) => [from, to, label]);
  expect(ends(["bridged", "shown"])[0]).toEqual([-1, 1, "0×8"]);
  expect(ends(["dropped", "shown"])).toEqual([[1, -1, "1×8"]]);
});

test("arrow keys follow edges into and out of an open box", () => {
  const drawing = drawn(...NESTED);
  const step = (key: string, arrow: string) => {
    const from = drawing.shapes.find(({ node }) => node.key === key) as Shape;
    return neighbour(drawing, from, arrow)?.node.key;
  };
  expect(step("op_0", "ArrowDown")).toBe("op_1");
  expect(step("op_2", "ArrowDown")).toBe("op_3");
  expect(step("op_3", "ArrowUp")).toBe("op_2");
  expect(step("op_0", "ArrowUp")).toBeUndefined();
});

test("a picture too large to read whole starts at its first node", () => {
  const camera = new Camera();
  camera.size.value = { width: 700, height: 500 };
  const whole = { x: 0, y: 0, width: 9000, height: 9000 };
  const first = { x: 40, y: 10, width: 90, height: 30 };
  camera.fit(whole, first);
  expect(contains(camera.window.value, first)).toBe(true);
  expect(camera.centre.value.zoom).toBeGreaterThan(0.8);
  camera.fit(whole);
  expect(contains(camera.window.value, whole, -1)).toBe(true);
});
