/**
 * Where cells fall on screen. Each direction has a scale of its own, so that 6 × 768 fills the view;
 * zooming stretches the squeezed direction until cells are square, and then both.
 */

import { type Box, narrow, type Slicing, span } from "./slicing";

export const MAX_CELL = 56;
const STRIPE = 28;
export const TITLE = 14;
const GAP = 4;

/** `x` and `y` are the centre of the view, as fractions of the whole picture. */
export interface Camera {
  zoom: number;
  x: number;
  y: number;
}
export const FIT: Camera = { zoom: 1, x: 0.5, y: 0.5 };

export const clamp = (value: number, low: number, high: number) =>
  Math.max(low, Math.min(high, value));

/** One direction: `panels` small multiples of `cells` cells, each after a gap of `lead` pixels. */
export class Track {
  readonly pitch: number;
  readonly total: number;
  readonly offset: number;

  constructor(
    readonly cells: number,
    readonly panels: number,
    readonly lead: number,
    readonly room: number,
    readonly scale: number,
    centre: number,
  ) {
    this.pitch = cells * scale + lead;
    this.total = panels * this.pitch;
    this.offset = clamp(centre * this.total - room / 2, 0, this.total - room);
  }

  pixel(panel: number, cell: number): number {
    return panel * this.pitch + this.lead + cell * this.scale - this.offset;
  }

  /** The inverse of `pixel`. The cell is fractional, and outside the panel in a gap. */
  place(pixel: number): [panel: number, cell: number] {
    const panel = clamp(Math.floor((pixel + this.offset) / this.pitch), 0, this.panels - 1);
    return [panel, (pixel - this.pixel(panel, 0)) / this.scale];
  }

  /** The cells of a panel that are on screen. */
  visible(panel: number): [start: number, stop: number] {
    const first = -this.pixel(panel, 0) / this.scale;
    const last = first + this.room / this.scale;
    return [clamp(Math.floor(first), 0, this.cells), clamp(Math.ceil(last), 0, this.cells)];
  }

  /** The centre at which this place falls on this pixel. */
  centreFor([panel, cell]: [number, number], pixel: number): number {
    return (this.pixel(panel, cell) + this.offset - pixel + this.room / 2) / this.total;
  }

  /** Cells narrower than a pixel are pooled. Large groups get more pixels, so that one stands out. */
  get step(): number {
    const step = 2 ** Math.max(0, Math.ceil(Math.log2(1 / this.scale)));
    return step > 8 ? 2 * step : step;
  }
}

export class Geometry {
  readonly x: Track;
  readonly y: Track;
  readonly maxZoom: number;
  /** The small multiples shown, as positions on the grid axis. */
  readonly facets: [start: number, stop: number];

  constructor(
    readonly slicing: Slicing,
    readonly width: number,
    readonly height: number,
    camera: Camera,
  ) {
    const [rows, columns] = [span(slicing, "rows")[1], span(slicing, "columns")[1]];
    this.facets = span(slicing, "grid");
    const count = this.facets[1] - this.facets[0];
    const [gap, title] = slicing.roles.includes("grid") ? [GAP, TITLE] : [0, 0];
    const fits = Array.from({ length: count }, (_, at) => {
      const [across, down] = [at + 1, Math.ceil(count / (at + 1))];
      const [w, h] = [width / across - gap, height / down - title];
      return { across, down, w, h, merit: Math.min(w / clamp(columns / rows, 0.25, 4), h) };
    });
    const { across, down, w, h } = fits.reduce((a, b) => (b.merit > a.merit ? b : a));
    const [fitX, fitY] = [Math.max(w, 1) / columns, Math.max(h, 1) / rows];
    const tight = Math.min(fitX, fitY, MAX_CELL);
    const stretch = Math.max(fitX, fitY) > 3 * tight;
    this.maxZoom = MAX_CELL / tight;
    const zoomed = tight * clamp(camera.zoom, 1, this.maxZoom);
    const scale = (fit: number) => Math.max(zoomed, stretch ? Math.min(fit, STRIPE) : 0);
    this.x = new Track(columns, across, gap, width, scale(fitX), camera.x);
    this.y = new Track(rows, down, title, height, scale(fitY), camera.y);
  }

  /** The column and row of a small multiple. */
  panel(facet: number): [number, number] {
    const at = facet - this.facets[0];
    return [at % this.x.panels, Math.floor(at / this.x.panels)];
  }

  /** The index in the tensor of the cell under a point. */
  indexAt(x: number, y: number): number[] | undefined {
    const [[across, column], [down, row]] = [this.x.place(x), this.y.place(y)];
    const facet = this.facets[0] + down * this.x.panels + across;
    const inside = column >= 0 && column < this.x.cells && row >= 0 && row < this.y.cells;
    if (!inside || facet >= this.facets[1]) return undefined;
    const drawn = { grid: facet, rows: Math.floor(row), columns: Math.floor(column), rgb: 0 };
    return this.slicing.roles.map((role, axis) =>
      role === "index" ? (this.slicing.index[axis] ?? 0) : drawn[role],
    );
  }

  /** Where the middle of a cell lies on each track. */
  placeOf(index: number[]): [[number, number], [number, number]] {
    const at = (role: "rows" | "columns" | "grid") => index[this.slicing.roles.indexOf(role)] ?? 0;
    const [across, down] = this.panel(at("grid"));
    return [
      [across, at("columns") + 0.5],
      [down, at("rows") + 0.5],
    ];
  }

  /** The camera with this zoom that puts a place on a point. */
  aim(zoom: number, place: ReturnType<Geometry["placeOf"]>, x: number, y: number): Camera {
    const next = new Geometry(this.slicing, this.width, this.height, { ...FIT, zoom });
    return {
      zoom: clamp(zoom, 1, this.maxZoom),
      x: next.x.centreFor(place[0], x),
      y: next.y.centreFor(place[1], y),
    };
  }

  /** The boxes of the tiles on screen. Small multiples share a tile as far as they fit in one. */
  tiles(budget: number): Box[] {
    const maxCells = Math.max(1, budget / span(this.slicing, "rgb")[1]);
    const side = Math.floor(Math.sqrt(maxCells));
    const size = (track: Track) => Math.min(side, Math.ceil(track.cells / track.step));
    const share = Math.floor(maxCells / (size(this.x) * size(this.y)));
    const cuts = (track: Track, panel: number) => {
      const [[start, stop], reach] = [track.visible(panel), side * track.step];
      const spans: Box = [];
      for (let at = start - (start % reach); start < stop && at < stop; at += reach) {
        spans.push([at, Math.min(at + reach, track.cells), track.step]);
      }
      return spans;
    };
    const boxes = new Map<string, Box>();
    const [start, stop] = this.facets;
    for (let facet = start; facet < stop; facet++) {
      const first = facet - ((facet - start) % share);
      const grid: Box[number] = [first, Math.min(first + share, stop), 1];
      const [across, down] = this.panel(facet);
      for (const rows of cuts(this.y, down)) {
        for (const columns of cuts(this.x, across)) {
          const box = narrow(this.slicing, { grid, rows, columns });
          boxes.set(`${box}`, box);
        }
      }
    }
    return [...boxes.values()];
  }

  /** The part of the slice that is on screen; all of it for small multiples. */
  onScreen(): Box {
    if (this.slicing.roles.includes("grid")) return narrow(this.slicing, {});
    const [rows, columns] = [this.y.visible(0), this.x.visible(0)];
    return narrow(this.slicing, { rows: [...rows, 1], columns: [...columns, 1] });
  }
}
