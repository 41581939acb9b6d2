import { expect, test } from "vitest";
import type { Node } from "../generated/graph/schema";
import { op } from "../graph/fixtures";
import { bytes, count } from "./format";
import { OpSet } from "./opset";
import { paint } from "./overlays";

test("unknown, zero, least and greatest each look different, and are in the legend", () => {
  const nodes = [null, 0, 10, 1e5].map((flops, index) => op(index, { flops }));
  const overlay = { name: "FLOPs", value: (node: Node) => node.flops ?? null, format: count };
  const { of, legend } = paint(overlay, nodes);
  expect(new Set(nodes.map((node) => of(node).fill)).size).toBe(4);
  expect(legend.map(([, text]) => text)).toEqual(["100K", "1K", "10", "0", "unknown"]);
});

test("a legend lists only the categories that are drawn", () => {
  const overlay = { name: "", category: () => "b", categories: { a: "red", b: "blue" } };
  expect(paint(overlay, [op(0)]).legend.map(([, text]) => text)).toEqual(["b"]);
});

test("sizes round as on the cards", () => {
  const sizes = [0, 999, 1000, 18_432, 999_999];
  expect(sizes.map(bytes)).toEqual(["0 B", "999 B", "1 kB", "18.4 kB", "1 MB"]);
});

test("a set of ops reads bits from the middle of a buffer", () => {
  const ops = OpSet.fromBits(new DataView(Uint8Array.of(255, 0b100, 0b1).buffer, 1));
  expect([ops.size, ops.has(2), ops.has(3, 8), ops.has(3, 9)]).toEqual([2, true, false, true]);
});
