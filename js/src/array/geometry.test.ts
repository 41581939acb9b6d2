import { expect, test } from "vitest";
import { FIT, Geometry, MAX_CELL } from "./geometry";
import { assign, type Box, firstSlicing, inherit, subscript } from "./slicing";

const first = (shape: number[], start: number[] | null = null, patches: number | null = null) =>
  firstSlicing({ shape, start, patches, colour_axis: null });
const photo = (shape: number[], colour_axis: number) =>
  firstSlicing({ shape, start: null, patches: null, colour_axis });

const cellsOf = (box: Box) =>
  box.reduce((count, [start, stop, step]) => count * Math.ceil((stop - start) / step), 1);
const covers = (box: Box, index: number[]) =>
  box.every(([start, stop], axis) => start <= Number(index[axis]) && Number(index[axis]) < stop);

const SLICINGS = [
  first([]),
  first([250_000_000]),
  first([1, 6, 50257]),
  first([16384, 16384]),
  photo([2, 3, 500, 600], 1),
  assign(first([3, 900, 700], [2, 0, 0]), 1, "columns"),
  assign(first([1, 2048, 7, 7], [0, 100, 0, 0]), 1, "grid"),
  assign(first([1500, 6, 1500]), 0, "grid"),
];

test.each(SLICINGS)("few tiles within the budget cover the screen for $shape", (slicing) => {
  for (const zoom of [1, 1.7, 40, Infinity]) {
    const geometry = new Geometry(slicing, 400, 300, { zoom, x: 0.9, y: 0.3 });
    const tiles = geometry.tiles(128 * 128);
    expect(tiles.length).toBeLessThanOrEqual(slicing.roles.includes("rgb") ? 48 : 24);
    expect(Math.max(...tiles.map(cellsOf))).toBeLessThanOrEqual(128 * 128);
    const under = Array.from({ length: 400 }, (_, x) => geometry.indexAt(x, (x * 37) % 300));
    const indexes = under.filter((index) => index !== undefined);
    expect(indexes.length).toBeGreaterThan(0);
    for (const index of indexes) expect(tiles.filter((box) => covers(box, index))).toHaveLength(1);
  }
});

test("zooming keeps the cell under the pointer where it is, down to printed numbers", () => {
  const slicing = assign(first([4, 5000, 5000]), 0, "grid");
  let geometry = new Geometry(slicing, 400, 420, FIT);
  const index = geometry.indexAt(301, 117);
  for (let zoom = 2; zoom < 1e4; zoom *= 2) {
    const camera = geometry.aim(zoom, [geometry.x.place(301), geometry.y.place(117)], 301, 117);
    geometry = new Geometry(slicing, 400, 420, camera);
    expect(geometry.indexAt(301, 117)).toEqual(index);
  }
  expect(index?.[0]).toBe(1);
  expect(geometry.x.scale).toBeCloseTo(MAX_CELL);
});

test("the subscript names the slice, and only the part on screen once zoomed in", () => {
  const slicing = first([1, 12, 100, 100], [0, 3, 0, 0]);
  const text = (zoom: number) =>
    subscript(slicing, new Geometry(slicing, 100, 100, { ...FIT, zoom }).onScreen());
  expect(text(1)).toBe("[0, 3, :, :]");
  expect(text(10)).toBe("[0, 3, 45:55, 45:55]");
});

test("an axis that takes a role hands its old one over", () => {
  expect(assign(first([2, 3, 4]), 0, "rows").roles).toEqual(["rows", "index", "columns"]);
  expect(assign(first([2, 3, 4]), 2, "rows").roles).toEqual(["index", "columns", "rows"]);
});

test("a photograph opens in colour", () => {
  expect(photo([8, 3, 224, 224], 1).roles).toEqual(["index", "rgb", "rows", "columns"]);
  expect(photo([480, 640, 3], 2).roles).toEqual(["rows", "columns", "rgb"]);
  expect(first([3, 128, 768]).roles).toEqual(["index", "rows", "columns"]);
  expect(assign(photo([3, 32, 32], 0), 0, "rows").roles).toEqual(["rows", "index", "columns"]);
});

test("patches are drawn wherever they lie", () => {
  expect(first([1, 14, 14, 768], null, 1).roles).toEqual(["index", "rows", "columns", "index"]);
});

test("the head is kept from an output to its attention pattern, but not across sizes", () => {
  const old = first([1, 12, 20, 64], [0, 7, 0, 0]);
  expect(inherit(first([1, 12, 20, 20]), old).index).toEqual([0, 7, 0, 0]);
  expect(inherit(first([1, 4, 20, 20]), old).index).toEqual([0, 0, 0, 0]);
});
