import { expect, test } from "vitest";
import type { Row } from "../generated/explorer/gradient_requests";
import type { Source } from "../sources/source";
import { blocksOf, columnsOf, feeders, largestNorm, loadRows } from "./rows";

const row = (parents: number[], norm?: number, rest: Partial<Row> = {}): Row => ({
  label: "op",
  module: "",
  parents,
  params: [],
  grad: norm === undefined ? undefined : { norm },
  ...rest,
});

// x and y, a product with a parameter, a detached copy of x and its use, and the loss.
const rows = [
  row([], 1),
  row([], 2),
  row([0], 3, { params: [7] }),
  row([0]),
  row([1, 3], 5),
  row([2, 4], 1),
];

test("the focus stops at a boundary", () => {
  expect(feeders(rows, "op", 0)).toEqual([0, 2, 5]);
  expect(feeders(rows, "param", 7)).toEqual([2, 5]);
});

test("no gradient is unknown, not zero", () => {
  expect(largestNorm(rows, 3, 4)).toBeNull();
  expect(largestNorm(rows, 0, 4)).toBe(3);
});

test("a pooled column selects where a bad gradient began", () => {
  const many = Array.from({ length: 1000 }, (_, at) => row([], at + 1, { absmax: 3.4e38 }));
  many[503] = row([], 0, { grad: { norm: 1, began_here: true }, absmax: 2 });
  const columns = columnsOf(many, 100);
  expect(columns).toHaveLength(100);
  expect(columns.filter((column) => column.bad)).toEqual([
    { start: 500, stop: 510, op: 503, activation: 2, gradient: 510, bad: true },
  ]);
});

test("rows arrive page by page", async () => {
  const request = async ({ start }: { start: number }) => ({
    result: rows.slice(start, start + 4),
  });
  const source = { request } as unknown as Source;
  expect(await loadRows(source, rows.length, new AbortController().signal)).toEqual(rows);
});

test("a block is the outermost numbered module", () => {
  const modules = ["wte", "t.h.0.ln_1", "t.h.0", "t.h.1.layers.3", "ln_2", "0.fc1"];
  const rows = modules.map((module) => row([], 1, { module }));
  expect(blocksOf(rows, columnsOf(rows, 10))).toEqual([
    { address: "t.h.0", start: 1, stop: 3 },
    { address: "t.h.1", start: 3, stop: 4 },
    { address: "0", start: 5, stop: 6 },
  ]);
});
