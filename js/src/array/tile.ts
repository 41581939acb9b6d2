/** The cells of one reply, read by small multiple, row and column whatever the order of the axes. */

import type { Reply } from "../sources/source";
import { KINDS, kindOf, rgb, type Scale } from "./colours";
import type { Box, Role } from "./slicing";

/** Along one role: the cells covered, how many groups they make, and the distance between those. */
interface Run {
  start: number;
  stop: number;
  step: number;
  count: number;
  stride: number;
}

export class Tile {
  readonly high: Float32Array | Float64Array;
  readonly low: Float32Array | Float64Array;
  readonly grid: Run;
  readonly rows: Run;
  readonly columns: Run;
  /** The largest ordinary magnitude, which sets the colours until the statistics arrive. */
  readonly limit: number = 0;
  /** How many groups are outside the colour ramp. */
  readonly special: number = 0;
  private picture?: { key: string; canvas: OffscreenCanvas };

  constructor(
    box: Box,
    readonly roles: Role[],
    { result, buffers }: Reply,
    readonly lowest: number | null,
  ) {
    const Floats = result === "float32" ? Float32Array : Float64Array;
    // Copied, because a buffer may start at an offset that a typed array cannot.
    const [high, low] = buffers.map(({ buffer, byteOffset, byteLength }) => {
      return new Floats(buffer.slice(byteOffset, byteOffset + byteLength) as ArrayBuffer);
    });
    this.high = high ?? new Floats();
    this.low = low ?? this.high;
    const counts = box.map(([start, stop, step]) => Math.ceil((stop - start) / step));
    const run = (role: Role): Run => {
      const axis = roles.indexOf(role);
      const [start, stop, step] = box[axis] ?? [0, 1, 1];
      const stride = counts.slice(axis + 1).reduce((a, b) => a * b, 1);
      return { start, stop, step, count: counts[axis] ?? 1, stride };
    };
    [this.grid, this.rows, this.columns] = [run("grid"), run("rows"), run("columns")];
    for (let at = 0; at < this.high.length; at++) {
      const [least, most] = this.bounds(at);
      if (kindOf(least, most, lowest)) this.special++;
      else if (least <= most) this.limit = Math.max(this.limit, most, -least);
    }
  }

  /** The position in the buffers of a group, counted from the tile's corner. */
  at(facet: number, row: number, column: number): number {
    return facet * this.grid.stride + row * this.rows.stride + column * this.columns.stride;
  }

  /** The least and the greatest cell. A ragged tensor has none where the least is greater. */
  bounds(at: number): [number, number] {
    return [this.low[at] as number, this.high[at] as number];
  }

  /** The bounds of the group that holds this cell, if the tile does. */
  find(facet: number, row: number, column: number): [number, number] | undefined {
    const within = ({ start, stop, step }: Run, cell: number) =>
      cell >= start && cell < stop ? Math.floor((cell - start) / step) : Number.NaN;
    const { grid, rows, columns } = this;
    const at = this.at(within(grid, facet), within(rows, row), within(columns, column));
    return Number.isNaN(at) ? undefined : this.bounds(at);
  }

  /** One pixel for each group, with the small multiples one below the other. */
  image(scale: Scale): OffscreenCanvas {
    if (this.picture?.key === scale.key) return this.picture.canvas;
    const { grid, rows, columns } = this;
    const pixels = new ImageData(columns.count, grid.count * rows.count);
    const { data } = pixels;
    const solid = new Map(Object.entries(KINDS).map(([k, style]) => [k, rgb(style[scale.theme])]));
    for (let line = 0, out = 0; line < pixels.height; line++) {
      for (let column = 0; column < columns.count; column++, out += 4) {
        const at = this.at(Math.floor(line / rows.count), line % rows.count, column);
        const [low, high] = this.bounds(at);
        if (low > high) continue;
        const kind = kindOf(low, high, this.lowest);
        const colour = (kind && solid.get(kind)) || scale.colour(scale.extreme(low, high));
        data[out] = colour[0];
        data[out + 1] = colour[1];
        data[out + 2] = colour[2];
        data[out + 3] = 255;
      }
    }
    const canvas = new OffscreenCanvas(pixels.width, pixels.height);
    canvas.getContext("2d")?.putImageData(pixels, 0, 0);
    this.picture = { key: scale.key, canvas };
    return canvas;
  }
}
