import { expect, test } from "vitest";
import { binsOf, gather, numberText, roundValues } from "./bins";

// Two rows of four steps, one of two, and six single steps.
const EDGES = [0, 4, 8, 10, 11, 12, 13, 14, 15, 16];
const spans = (low: number, high: number, most: number) =>
  binsOf(EDGES, [low, high], most).map(({ first, last }) => `${first}-${last}`);

test("bins are as wide as the widest row in view", () => {
  expect(spans(0, 15, 100)).toEqual(["0-3", "4-7", "8-11", "12-15"]);
  expect(spans(9, 13, 100)).toEqual(["8-9", "10-11", "12-13"]);
  expect(spans(13, 15, 100)).toEqual(["13-13", "14-14", "15-15"]);
  expect(spans(0, 15, 2)).toEqual(["0-7", "8-15"]);
});

test("a mean weighs rows by their steps, and leaves out what is not finite", () => {
  const values = Float32Array.of(0, 0, 1, 4, NaN, Infinity);
  const bin = { first: 8, last: 12, from: 2, to: 6 };
  expect(gather(values, EDGES, bin, false)).toEqual({ value: 2, bad: true });
  expect(gather(values, EDGES, bin, true)).toEqual({ value: 4, bad: true });
  expect(gather(values, EDGES, { ...bin, from: 4, to: 5 }, true)).toEqual({
    value: NaN,
    bad: false,
  });
});

test("ticks are round, and those of steps are whole", () => {
  expect(roundValues(17, 87, 4)).toEqual([20, 40, 60, 80]);
  expect(roundValues(0, 2, 15, 1)).toEqual([0, 1, 2]);
  expect(roundValues(5, 5, 15, 1)).toEqual([5]);
  expect(roundValues(-0.3, 0.3, 4).map((it) => numberText(it))).toEqual(["-0.2", "0", "0.2"]);
});
