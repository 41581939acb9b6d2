/** How much room nodes and labels take. The fonts here are those of graph.css. */

import type { Node } from "../generated/graph/schema";

export const HEADER = 28;
export const TOGGLE = 22;
// These three have the same widths, so a saved view or picture holds on another machine.
const FAMILY = 'Helvetica, Arial, "Liberation Sans", sans-serif';
const MAX_CHARACTERS = 36;

let context: OffscreenCanvasRenderingContext2D | null = null;

function widthOf(text: string, font: string): number {
  context ??= new OffscreenCanvas(1, 1).getContext("2d");
  if (!context) return 0;
  context.font = `${font} ${FAMILY}`;
  return context.measureText(text).width;
}

/** Shortens in the middle, because the end of a name is what tells it from its neighbours. */
export function clip(text: string): string {
  return text.length > MAX_CHARACTERS ? `${text.slice(0, 20)}…${text.slice(-15)}` : text;
}

export const titleOf = (node: Node) => clip(node.title) + (node.repeats ? ` ×${node.repeats}` : "");
export const titleWidth = (node: Node) => widthOf(titleOf(node), "600 13px");
export const labelWidth = (label: string) => widthOf(label, "11px") + 12;

/** What the header of an open box shows after its toggle. */
export function headerWidth(node: Node): number {
  return node.key ? TOGGLE + titleWidth(node) + widthOf(clip(node.subtitle), "11px") + 22 : 0;
}

export function sizeOf(node: Node, atLeast: number): { width: number; height: number } {
  const text = Math.max(titleWidth(node), widthOf(clip(node.subtitle), "11px"));
  const width = Math.max(text + (node.scope ? 2 * TOGGLE + 8 : 26), atLeast, 84);
  // An even width keeps the centre on a whole pixel.
  return { width: 2 * Math.ceil(width / 2), height: node.subtitle ? 37 : 24 };
}
