/** The cells of one reply, read by small multiple, row and column whatever the order of the axes. */

import type { Reply } from "../sources/source";
import { KINDS, kindOf, type Rgb, rgb, type Scale } from "./colours";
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
  readonly channels: Run;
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
    this.channels = run("rgb");
    for (let at = 0; at < this.high.length; at++) {
      const [least, most] = [this.low[at] as number, this.high[at] as number];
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
    let [low, high] = [Infinity, -Infinity];
    for (let channel = 0; channel < this.channels.count; channel++) {
      low = Math.min(low, this.low[at + channel * this.channels.stride] as number);
      high = Math.max(high, this.high[at + channel * this.channels.stride] as number);
    }
    return [low, high];
  }

  /** The small multiple, the row and the column of the first group with this extreme. */
  locate(value: number): [number, number, number] | undefined {
    const at = Math.max(this.high.indexOf(value), this.low.indexOf(value));
    const middle = ({ start, step, stride, count }: Run) =>
      start + ((Math.floor(at / stride) % count) + 0.5) * step;
    if (at < 0) return undefined;
    return [Math.floor(middle(this.grid)), middle(this.rows), middle(this.columns)];
  }

  private colour(at: number, scale: Scale): Rgb | undefined {
    const [low, high] = this.bounds(at);
    const kind = kindOf(low, high, this.lowest);
    if (low > high) return undefined;
    if (kind) return rgb(KINDS[kind][scale.theme]);
    if (this.channels.count === 1) return scale.colour(scale.extreme(low, high));
    return [0, 1, 2].map((channel) => {
      const cell = at + channel * this.channels.stride;
      return scale.brightness(((this.low[cell] as number) + (this.high[cell] as number)) / 2);
    }) as Rgb;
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
    for (let line = 0, out = 0; line < pixels.height; line++) {
      const facet = Math.floor(line / rows.count);
      const own = scale.of(grid.start + facet);
      for (let column = 0; column < columns.count; column++, out += 4) {
        const colour = this.colour(this.at(facet, line % rows.count, column), own);
        if (!colour) continue;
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
