/** How gradients, comparison and notes add to the explorer without it knowing about them. */

import type { ComponentType } from "preact";
import type { Details, Node } from "../generated/graph/schema";
import type { Source } from "../sources/source";
import type { App } from "./state";

interface OverlayBase {
  name: string;
  /** A line under the legend. */
  note?: string;
  /** Called when the overlay is chosen, to fetch what it needs into a signal. */
  load?(): Promise<unknown>;
}

/** Colours nodes by a number, on a logarithmic scale. Null is unknown, which is not zero. */
export interface ScaleOverlay extends OverlayBase {
  value(node: Node): number | null;
  format(value: number): string;
}

/** Colours nodes by one of `categories`, which maps each name to a CSS colour. */
export interface CategoryOverlay extends OverlayBase {
  category(node: Node): string | null;
  categories: Record<string, string>;
}

export type Overlay = ScaleOverlay | CategoryOverlay;

export interface Panel {
  name: string;
  View: ComponentType;
}

/** What the array viewer is asked to show. */
export interface ShownValue {
  source: Source;
  target: { kind: "op" | "param"; index: number };
  expression: string;
}

/** Functions here run while rendering, so the signals that they read are tracked. */
export interface Plugin {
  css?: string;
  overlays?: Overlay[] | (() => Overlay[]);
  /** Tabs beside the inspector. */
  panels?: Panel[] | (() => Panel[]);
  Toolbar?: ComponentType;
  /** A strip above the graph. */
  Banner?: ComponentType;
  /** In the inspector, above the value. */
  Lead?: ComponentType<{ details: Details }>;
  /** In the inspector, below the facts. */
  Section?: ComponentType<{ details: Details }>;
  /** In the inspector, just above the array viewer. */
  ValueControls?: ComponentType<{ details: Details }>;
  value?(shown: ShownValue): ShownValue;
  badge?(node: Node): string | undefined;
}

/** Called once for each view. A feature that has nothing to do there returns undefined. */
export type Feature = (app: App) => Plugin | undefined;
