/** What the panels of a run's chart share. */

import type { ComponentChildren } from "preact";
import type { Bin, Range } from "./bins";

export const [BLUE, ORANGE, RED, AMBER] = ["#4f8fd0", "#dd7436", "#d8334a", "#c28313"];

/** The axis of steps. A step is as wide as any other, with its number in the middle. */
export interface Axis {
  range: Range;
  left: number;
  right: number;
  x(step: number): number;
  step(x: number): number;
}

export function axisOf(range: Range, left: number, right: number): Axis {
  const [low, high] = range;
  const size = (right - left) / (high + 1 - low);
  return {
    range,
    left,
    right,
    x: (step) => Math.min(right, Math.max(left, left + (step + 0.5 - low) * size)),
    step: (x) => Math.min(high, Math.max(low, low + Math.floor((x - left) / size))),
  };
}

export const middleOf = (axis: Axis, bin: Bin) =>
  (axis.x(bin.first - 0.5) + axis.x(bin.last + 0.5)) / 2;

/** What lies under the pointer: its steps, a line for each value, and what points it out. */
export interface Reading {
  bin?: Bin;
  lines: { colour?: string; name: string; value: string }[];
  highlight?: ComponentChildren;
  /** The address of the layer. */
  layer?: string;
}

/** A panel is drawn once for its data and axis, and read at each move of the pointer. */
export interface Drawing {
  height: number;
  picture: ComponentChildren;
  /** How many steps its widest point or cell stands for. */
  binWidth: number;
  read(x: number, y: number): Reading;
}

export const widest = (bins: Bin[]) => Math.max(1, ...bins.map((it) => it.last + 1 - it.first));
