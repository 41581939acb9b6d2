import { expect, test } from "vitest";
import { kindOf, Scale, short } from "./colours";

test("colours diverge around zero, on either curve", () => {
  for (const knee of [undefined, 0.1]) {
    const scale = new Scale({ min: -3, max: 50, knee, centre: 7 }, "light");
    expect([-99, -50, 0, 50].map((value) => scale.position(value))).toEqual([-1, -1, 0, 1]);
    expect(scale.position(1) > 0.4).toBe(knee !== undefined);
  }
  expect(new Scale({ min: 0, max: 0 }, "light").position(0)).toBe(0);
});

test("a group shows its outlier, even one that is nearer to zero than the rest", () => {
  expect(new Scale({ min: 0, max: 101, centre: 100 }, "light").extreme(0, 101)).toBe(0);
  expect(new Scale({ min: -2, max: 9 }, "light").extreme(-2, 9)).toBe(9);
});

test("a small multiple with a range of its own uses all of the ramp", () => {
  const scale = new Scale({ min: 0, max: 50, panels: [[64, 0, 2]] }, "light");
  expect([scale.of(64).position(1), scale.of(65).position(1)]).toEqual([0.5, 0.02]);
});

test("a fault wins over a mask, and a mask is not a value", () => {
  expect(kindOf(-65504, Infinity, -65504)).toBe("posinf");
  expect(kindOf(-Infinity, 3, -65504)).toBe("neginf");
  expect(kindOf(-65504, 3, -65504)).toBe("masked");
  expect(kindOf(-65504, 3, null)).toBeUndefined();
});

test("short numbers fit a cell, and keep every digit of a token id", () => {
  const texts = [0, 0.123456, -0.01234, 50256, 1e-5, 3e38, -Infinity].map((value) => short(value));
  expect(texts).toEqual(["0", "0.123", "-0.0123", "50256", "1.0e-5", "3.0e38", "-inf"]);
});
