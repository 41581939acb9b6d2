import { expect, test } from "vitest";
import { FIT, Geometry, MAX_CELL } from "./geometry";
import { assign, type Box, firstSlicing, subscript } from "./slicing";

const cellsOf = (box: Box) =>
  box.reduce((count, [start, stop, step]) => count * Math.ceil((stop - start) / step), 1);
const covers = (box: Box, index: number[]) =>
  box.every(([start, stop], axis) => start <= Number(index[axis]) && Number(index[axis]) < stop);

const SLICINGS = [
  firstSlicing([]),
  firstSlicing([250_000_000]),
  firstSlicing([1, 6, 50257]),
  firstSlicing([16384, 16384]),
  assign(firstSlicing([3, 900, 700], [2, 0, 0]), 1, "columns"),
  assign(firstSlicing([1, 2048, 7, 7], [0, 100, 0, 0]), 1, "grid"),
  assign(firstSlicing([1500, 6, 1500]), 0, "grid"),
];

test.each(SLICINGS)("few tiles within the budget cover the screen for $shape", (slicing) => {
  for (const zoom of [1, 1.7, 40, Infinity]) {
    const geometry = new Geometry(slicing, 400, 300, { zoom, x: 0.9, y: 0.3 });
    const tiles = geometry.tiles(128 * 128);
    expect(tiles.length).toBeLessThanOrEqual(24);
    expect(Math.max(...tiles.map(cellsOf))).toBeLessThanOrEqual(128 * 128);
    const under = Array.from({ length: 400 }, (_, x) => geometry.indexAt(x, (x * 37) % 300));
    const indexes = under.filter((index) => index !== undefined);
    expect(indexes.length).toBeGreaterThan(0);
    for (const index of indexes) expect(tiles.filter((box) => covers(box, index))).toHaveLength(1);
  }
});

test("zooming keeps the cell under the pointer where it is, down to printed numbers", () => {
  const slicing = assign(firstSlicing([4, 5000, 5000]), 0, "grid");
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
  const slicing = firstSlicing([1, 12, 100, 100], [0, 3, 0, 0]);
  const text = (zoom: number) =>
    subscript(slicing, new Geometry(slicing, 100, 100, { ...FIT, zoom }).onScreen());
  expect(text(1)).toBe("[0, 3, :, :]");
  expect(text(10)).toBe("[0, 3, 45:55, 45:55]");
});

test("an axis that takes a role hands its old one over", () => {
  expect(assign(firstSlicing([2, 3, 4]), 0, "rows").roles).toEqual(["rows", "index", "columns"]);
  expect(assign(firstSlicing([2, 3, 4]), 2, "rows").roles).toEqual(["index", "columns", "rows"]);
});
