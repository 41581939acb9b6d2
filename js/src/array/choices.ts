/** What the user chose in the array viewer. It outlives the viewer, which comes and goes. */

import { signal } from "@preact/signals";
import type { ArrayInfo, Aspect, PatchesOrigin } from "../generated/explorer/array_schema";
import type { Camera } from "./geometry";
import type { Slicing } from "./slicing";

/** A model has few different shapes, and this many reach back over a whole block. */
const MAX_VISITS = 24;

/** How one value was left. */
export interface Visit {
  /** Tells this value, with its first non-finite cell, from every other. */
  key: string;
  info: ArrayInfo;
  slicing: Slicing;
  camera: Camera;
  range: "slice" | "tensor";
  curve: "auto" | "linear" | "log";
  tokenAxes: number[];
}

export class Choices {
  readonly aspect = signal<Aspect>("value");
  readonly patches = signal<{ axis: number; origin: PatchesOrigin } | undefined>(undefined);
  /** The last visit to each shape, newest first. */
  visits: Visit[] = [];

  remember(visit: Visit): void {
    const others = this.visits.filter(({ info }) => `${info.shape}` !== `${visit.info.shape}`);
    this.visits = [visit, ...others].slice(0, MAX_VISITS);
  }

  choosePatches({ aspect, shape }: ArrayInfo, axis: number | null): void {
    const attention = aspect === "attention";
    this.patches.value =
      axis === null ? undefined : { axis, origin: { attention, sizes: shape.slice(0, axis + 1) } };
  }
}
