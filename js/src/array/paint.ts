/** Draws the heatmap: tiles, then patterns, rings and numbers where they fit, then the axes. */

import { KINDS, type Kind, kindOf, type Scale, short } from "./colours";
import { type Geometry, TITLE, type Track } from "./geometry";
import type { Role } from "./slicing";
import type { Tile } from "./tile";

type Context = CanvasRenderingContext2D;

const FONT = "10px ui-monospace, Menlo, Consolas, monospace";
export const LETTER = 6.1;
export const LABEL_LETTERS = 11;
const PATTERN_FROM = 6;
/** Faults are circled while they are this few in a tile and too small to notice. */
const RINGS = 24;

export interface Scene {
  geometry: Geometry;
  margin: { left: number; top: number };
  scale: Scale;
  tiles: Tile[];
  /** An earlier view, which stands in for tiles that have not arrived. */
  backdrop: Tile[];
  label(role: Role, at: number): string;
  named(role: Role): boolean;
  pinned?: number[];
  /** Values to circle where cells are too small to notice. */
  outliers: number[];
}

export function paint(context: Context, scene: Scene, ink: string): void {
  const { geometry, margin } = scene;
  context.translate(margin.left, margin.top);
  context.font = FONT;
  context.textBaseline = "middle";
  context.imageSmoothingEnabled = false;
  context.fillStyle = ink;
  paintAxis(context, scene, "rows");
  paintAxis(context, scene, "columns");
  context.beginPath();
  context.rect(0, 0, geometry.width, geometry.height);
  context.clip();
  for (const pass of [paintImage, paintCells]) {
    for (const tile of pass === paintImage ? [...scene.backdrop, ...scene.tiles] : scene.tiles) {
      const stop = Math.min(tile.grid.stop, geometry.facets[1]);
      for (let facet = Math.max(tile.grid.start, geometry.facets[0]); facet < stop; facet++) {
        pass(context, scene, tile, facet);
      }
    }
  }
  context.fillStyle = ink;
  if (geometry.y.lead) paintTitles(context, scene);
  const { x, y } = geometry;
  const strong = scene.scale.theme === "dark" ? "#fff" : "#111";
  for (const value of Math.min(x.scale, y.scale) < 2 ? scene.outliers : []) {
    const [facet, row = 0, column = 0] = scene.tiles.flatMap((tile) => tile.locate(value) ?? []);
    if (facet === undefined) continue;
    const [across, down] = geometry.panel(facet);
    ring(context, x.pixel(across, column), y.pixel(down, row), strong, [3, 2]);
  }
  if (scene.pinned) {
    const [across, down] = geometry.placeOf(scene.pinned);
    const [width, height] = [Math.max(x.scale, 8), Math.max(y.scale, 8)];
    context.strokeStyle = strong;
    context.lineWidth = 2;
    context.strokeRect(
      x.pixel(...across) - width / 2,
      y.pixel(...down) - height / 2,
      width,
      height,
    );
  }
}

function ring(context: Context, x: number, y: number, colour: string, dashes: number[] = []): void {
  context.strokeStyle = colour;
  context.lineWidth = 1.5;
  context.setLineDash(dashes);
  context.beginPath();
  context.arc(x, y, 7, 0, 2 * Math.PI);
  context.stroke();
  context.setLineDash([]);
}

/** The pixels from the start of one group to the start of another, rounded so that no seam shows. */
function reach(track: Track, panel: number, run: Tile["rows"], from: number, to: number) {
  const edge = (group: number) =>
    Math.round(track.pixel(panel, Math.min(run.start + group * run.step, run.stop)));
  return [edge(from), Math.max(1, edge(to) - edge(from))] as const;
}

/** The groups of a tile that are on screen. */
function shown(track: Track, panel: number, run: Tile["rows"]) {
  const [start, stop] = track.visible(panel);
  const first = Math.max(0, Math.floor((start - run.start) / run.step));
  return [first, Math.min(run.count, Math.ceil((stop - run.start) / run.step))] as const;
}

function paintImage(context: Context, { geometry, scale }: Scene, tile: Tile, facet: number): void {
  const { x, y } = geometry;
  const [across, down] = geometry.panel(facet);
  const [[left, right], [top, bottom]] = [
    shown(x, across, tile.columns),
    shown(y, down, tile.rows),
  ];
  const line = (facet - tile.grid.start) * tile.rows.count;
  // The last group of an axis may be narrower than the others, so it is drawn by itself.
  const parts = (from: number, to: number, { count, step }: Tile["rows"]) => {
    const cut = to === count && step > 1 ? to - 1 : to;
    return [[from, cut] as const, [Math.max(from, cut), to] as const].filter(([a, b]) => a < b);
  };
  for (const [x0, x1] of parts(left, right, tile.columns)) {
    for (const [y0, y1] of parts(top, bottom, tile.rows)) {
      const [px, width] = reach(x, across, tile.columns, x0, x1);
      const [py, height] = reach(y, down, tile.rows, y0, y1);
      context.drawImage(tile.image(scale), x0, line + y0, x1 - x0, y1 - y0, px, py, width, height);
    }
  }
}

function paintCells(context: Context, { geometry, scale }: Scene, tile: Tile, facet: number): void {
  const { x, y } = geometry;
  const printed = x.scale >= 38 && y.scale >= 13 && tile.channels.count === 1;
  const patterned = Math.min(x.scale, y.scale) >= PATTERN_FROM;
  if (!printed && !(tile.special && (patterned || tile.special <= RINGS))) return;
  const [across, down] = geometry.panel(facet);
  const [[left, right], [top, bottom]] = [
    shown(x, across, tile.columns),
    shown(y, down, tile.rows),
  ];
  context.textAlign = "center";
  for (let row = top; row < bottom; row++) {
    const [py, height] = reach(y, down, tile.rows, row, row + 1);
    for (let column = left; column < right; column++) {
      const [low, high] = tile.bounds(tile.at(facet - tile.grid.start, row, column));
      const kind = kindOf(low, high, tile.lowest);
      if (!kind && !(printed && low <= high)) continue;
      const [px, width] = reach(x, across, tile.columns, column, column + 1);
      const [midX, midY] = [px + width / 2, py + height / 2];
      if (kind && !patterned) {
        ring(context, midX, midY, KINDS[kind][scale.theme]);
      } else if (kind) {
        context.fillStyle = pattern(context, kind, scale.theme);
        context.fillRect(px, py, width, height);
      }
      if (!printed) continue;
      const strong = kind
        ? kind === "nan" || kind === "posinf"
        : Math.abs(scale.of(facet).position(high)) > 0.68;
      const text = kind === "masked" ? "mask" : short(high, x.scale >= 48 ? 3 : 2);
      if (kind) {
        context.fillStyle = KINDS[kind][scale.theme];
        context.fillRect(midX - 14, midY - 6, 28, 12);
      }
      context.fillStyle = strong === (scale.theme === "light") ? "#fff" : "#16181d";
      context.fillText(text, midX, midY, width - 4);
    }
  }
}

const patterns = new Map<string, CanvasPattern | string>();

function pattern(context: Context, kind: Kind, theme: Scale["theme"]): CanvasPattern | string {
  let made = patterns.get(kind + theme);
  if (!made) {
    made = context.createPattern(swatch(kind, theme), "repeat") ?? KINDS[kind][theme];
    patterns.set(kind + theme, made);
  }
  return made;
}

/** One repeat of a kind's pattern, which tells it apart without colour. */
export function swatch(kind: Kind, theme: Scale["theme"]): HTMLCanvasElement {
  const canvas = Object.assign(document.createElement("canvas"), { width: 6, height: 6 });
  const context = canvas.getContext("2d") as Context;
  context.fillStyle = KINDS[kind][theme];
  context.fillRect(0, 0, 6, 6);
  context.fillStyle = theme === "light" ? "#fff9" : "#0008";
  for (let at = 0; at < 6; at++) {
    const dots = { 0: [at, 2], 45: [at, at], 90: [2, at], 135: [at, 5 - at] } as const;
    for (const angle of KINDS[kind].lines) context.fillRect(dots[angle][0], dots[angle][1], 1, 1);
  }
  return canvas;
}

function fitted(text: string, letters: number): string {
  const chars = [...text];
  return chars.length > letters ? `${chars.slice(0, letters - 1).join("")}…` : text;
}

function paintAxis(context: Context, scene: Scene, role: "rows" | "columns"): void {
  const { geometry, margin, label } = scene;
  const track = role === "rows" ? geometry.y : geometry.x;
  if (!geometry.slicing.roles.includes(role)) return;
  const upright = role === "columns" && scene.named(role);
  const letters = Math.floor(((upright ? margin.top : margin.left) - 4) / LETTER);
  const needed =
    role === "rows" || upright ? 11 : label(role, track.cells - 1).length * LETTER + 12;
  // Beside small multiples, a few numbers would only clutter.
  if (track.panels > 1 && track.pitch < 8 * needed && !scene.named(role)) return;
  const every = roundUp(needed / track.scale);
  context.textAlign = role === "rows" ? "right" : upright ? "left" : "center";
  for (let panel = 0; panel < track.panels; panel++) {
    const [start, stop] = track.visible(panel);
    for (let cell = Math.ceil(start / every) * every; cell < stop; cell += every) {
      const at = track.pixel(panel, cell + 0.5);
      const text = label(role, cell);
      const half = role === "rows" || upright ? 0 : (text.length * LETTER) / 2;
      const crowded = panel < track.panels - 1 && (track.cells - cell) * track.scale < needed;
      if (at < 0 || at + half > track.room || crowded) continue;
      if (role === "rows") context.fillText(fitted(text, letters), -4, at);
      else if (!upright) context.fillText(text, at, -7);
      else {
        context.rotate(-Math.PI / 2);
        context.fillText(fitted(text, letters), 4, at);
        context.rotate(Math.PI / 2);
      }
    }
  }
}

/** The next of 1, 2, 5, 10, 20 and so on. */
function roundUp(value: number): number {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return power * ([1, 2, 5].find((times) => times * power >= value) ?? 10);
}

function paintTitles(context: Context, { geometry, label, scale }: Scene): void {
  const { x, y, facets } = geometry;
  context.textAlign = "left";
  for (let facet = facets[0]; facet < facets[1]; facet++) {
    const [across, down] = geometry.panel(facet);
    const letters = Math.max(2, Math.floor(x.pitch / LETTER));
    const name = label("grid", facet);
    const ranged = `${name} ${scale.of(facet).caption}`;
    const text = !scale.shared && ranged.length <= letters ? ranged : fitted(name, letters);
    context.fillText(text, x.pixel(across, 0), y.pixel(down, 0) - TITLE / 2 + 1);
  }
}
