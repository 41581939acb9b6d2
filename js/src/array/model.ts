/** The state of one open tensor, and everything that follows from it: geometry, tiles, colours. */

import { batch, computed, effect, type Signal, signal } from "@preact/signals";
import type { ShownValue } from "../app/feature";
import type { ArrayInfo, ArraySummary, Landmark } from "../generated/explorer/array_schema";
import type { Reply, Request } from "../sources/source";
import type { Visit } from "./choices";
import { Scale } from "./colours";
import { type Camera, FIT, Geometry } from "./geometry";
import type { Loader } from "./loader";
import { LABEL_LETTERS, LETTER } from "./paint";
import {
  firstSlicing,
  inherit,
  type Role,
  type Slicing,
  sliceBox,
  span,
  wholeBox,
} from "./slicing";
import { Tile } from "./tile";

/** The largest magnitude is this many times the typical one before colours turn logarithmic. */
const HEAVY_TAIL = 60;
/** Statistics of more cells would keep the kernel from tiles for seconds, so they are asked for. */
const SCAN_GATE = 2 ** 27;
/** So many cells are read in a few milliseconds. */
export const QUICK_CELLS = 2 ** 22;
/** An extreme this many deviations from the mean is circled. */
const OUTLIER = 10;

export class Model {
  readonly slicing: Signal<Slicing>;
  readonly tokenAxes: Signal<number[]>;
  readonly camera = signal<Camera>(FIT);
  /** The room for the heatmap with its labels, once it is known. */
  readonly size = signal<{ width: number; height: number } | undefined>(undefined);
  readonly range = signal<Visit["range"]>("slice");
  readonly curve = signal<Visit["curve"]>("auto");
  readonly scanAnyway = signal(false);
  readonly dark = signal(false);
  readonly hovered = signal<number[] | undefined>(undefined);
  readonly pinned = signal<number[] | undefined>(undefined);
  readonly message = signal("");
  private readonly key: string;
  private readonly decoded = new WeakMap<Reply, Tile>();
  private lastTiles: Tile[] = [];
  private lastSummary?: ArraySummary;
  private largestSeen = 0;
  private jumps = 0;

  /** The choices of earlier `visits` carry over, as far as their shapes agree with this one. */
  constructor(
    private readonly loader: Loader,
    readonly target: ShownValue["target"],
    readonly info: ArrayInfo,
    visits: Visit[],
  ) {
    this.key = JSON.stringify([target, info.aspect, info.start]);
    const same = visits.find((visit) => `${visit.info.shape}` === `${info.shape}`);
    const returned = same?.key === this.key;
    const slicing = inherit(same?.slicing ?? firstSlicing(info), ...visits.map((it) => it.slicing));
    // A non-finite cell decides the slice, unless the user has seen it and moved on.
    const start = returned ? null : info.start;
    this.slicing = signal(start ? { ...slicing, index: start } : slicing);
    this.tokenAxes = signal(returned ? same.tokenAxes : info.token_axes);
    if (same) {
      this.range.value = same.range;
      this.curve.value = same.curve;
      if (!start) this.camera.value = same.camera;
    }
  }

  /** Fetches what is on screen, from now until the returned function is called. */
  load(): () => void {
    return effect(() => this.loader.want(this.requests.value));
  }

  visit(): Visit {
    return {
      key: this.key,
      info: this.info,
      slicing: this.slicing.peek(),
      camera: this.camera.peek(),
      range: this.range.peek(),
      curve: this.curve.peek(),
      tokenAxes: this.tokenAxes.peek(),
    };
  }

  /** The token at a position, with its white space made visible, or else the position. */
  label = (role: Role, at: number): string =>
    this.token(this.slicing.value.roles.indexOf(role), at) ?? `${at}`;

  named = (role: Role): boolean =>
    this.token(this.slicing.value.roles.indexOf(role), 0) !== undefined;

  /** While several samples are drawn, only a single `cell` has tokens. */
  token(axis: number, at: number, cell?: number[]): string | undefined {
    const [{ tokens, samples }, { roles, index }] = [this.info, this.slicing.value];
    if (!this.tokenAxes.value.includes(axis)) return undefined;
    if (samples && !cell && roles[samples.axis] !== "index") return undefined;
    const along = (cell ?? index)[samples?.axis ?? -1] ?? 0;
    const own = tokens[samples ? Math.floor(along / samples.step) % samples.total : 0];
    return own?.[at]?.replaceAll("\n", "↵").replaceAll("\t", "→").replace(/^ +$/, "␣");
  }

  readonly margin = computed(() => {
    const slicing = this.slicing.value;
    const { named } = this;
    const longest = this.info.tokens
      .flat()
      .reduce((most, token) => Math.max(most, token.length), 4);
    const words = Math.ceil(Math.min(longest, LABEL_LETTERS) * LETTER) + 6;
    const digits = Math.ceil(`${span(slicing, "rows")[1] - 1}`.length * LETTER) + 6;
    return { left: named("rows") ? words : digits, top: named("columns") ? words : 15 };
  });

  readonly geometry = computed(() => {
    const [size, { left, top }, camera] = [this.size.value, this.margin.value, this.camera.value];
    return size && new Geometry(this.slicing.value, size.width - left, size.height - top, camera);
  });

  private ask(type: string, fields: object): Request {
    const { aspect, patches } = this.info;
    return { type, target: this.target, aspect, patches, ...fields };
  }

  private reply<T>(request: Request | undefined): Reply<T> | undefined {
    const answer = request && this.loader.get(request);
    return answer instanceof Error ? undefined : (answer as Reply<T> | undefined);
  }

  private readonly focus = computed(() => this.hovered.value ?? this.pinned.value);
  private readonly boxes = computed(() => this.geometry.value?.tiles(this.info.tile_cells) ?? []);
  private readonly cellRequests = computed(() => {
    const [index, axis] = [this.focus.value, this.slicing.value.roles.indexOf("rgb")];
    if (!index) return [];
    const cells = axis < 0 ? [index] : [0, 1, 2].map((channel) => index.with(axis, channel));
    return cells.map((index) => this.ask("array_cell", { index }));
  });
  readonly rangeBox = computed(() =>
    this.range.value === "slice" ? sliceBox(this.slicing.value) : wholeBox(this.info.shape),
  );
  readonly rangeCells = computed(() =>
    this.rangeBox.value.reduce((count, [start, stop]) => count * (stop - start), 1),
  );
  readonly gated = computed(
    () =>
      this.rangeCells.value > SCAN_GATE && this.range.value === "slice" && !this.scanAnyway.value,
  );
  private readonly summaryRequest = computed(() => {
    const grid = this.slicing.value.roles.indexOf("grid");
    const panels = grid >= 0 && this.range.value === "slice" ? grid : null;
    const box = this.rangeBox.value;
    return this.gated.value ? undefined : this.ask("array_summary", { box, panels });
  });
  readonly requests = computed(() => {
    const tiles = this.boxes.value.map((box) => this.ask("array_tile", { box }));
    // Requests that travel together are answered together, so a slow summary lets the tiles go first.
    const waits = this.rangeCells.value > QUICK_CELLS && !this.tiles.value.complete;
    const summary = waits ? undefined : this.summaryRequest.value;
    const all = [...this.cellRequests.value, ...tiles, summary];
    return tiles.length ? all.filter((request) => request !== undefined) : [];
  });

  readonly error = computed(() =>
    this.requests.value.map((request) => this.loader.get(request)).find((a) => a instanceof Error),
  );

  readonly tiles = computed(() => {
    const { roles } = this.slicing.value;
    const tiles = this.boxes.value.flatMap((box) => {
      const reply = this.reply(this.ask("array_tile", { box }));
      if (!reply) return [];
      const known = this.decoded.get(reply);
      const tile = known?.roles === roles ? known : new Tile(box, roles, reply, this.info.lowest);
      this.decoded.set(reply, tile);
      return [tile];
    });
    const complete = tiles.length > 0 && tiles.length === this.boxes.value.length;
    if (complete) this.lastTiles = tiles;
    const backdrop = complete ? [] : this.lastTiles.filter((tile) => tile.roles === roles);
    return { tiles, backdrop, complete };
  });

  /** While the next summary is on its way, the last one keeps the colours and the page steady. */
  readonly summary = computed(() => {
    const fresh = this.reply<ArraySummary>(this.summaryRequest.value)?.result;
    this.lastSummary = this.gated.value ? undefined : (fresh ?? this.lastSummary);
    return this.lastSummary && { ...this.lastSummary, fresh: fresh !== undefined };
  });

  readonly scale = computed(() => {
    const theme = this.dark.value ? "dark" : "light";
    if (!this.summary.value) {
      this.largestSeen = Math.max(this.largestSeen, ...this.tiles.value.tiles.map((t) => t.limit));
      return new Scale({ min: -this.largestSeen, max: this.largestSeen }, theme);
    }
    const { stats, histogram, panels } = this.summary.value;
    const [min, max] = [stats.min ?? 0, stats.max ?? 0];
    const limit = Math.max(max, -min);
    // Probabilities are read on a linear scale, however small most of them are.
    const heavy = limit > HEAVY_TAIL * histogram.typical && !(min >= 0 && max <= 1);
    const log = this.curve.value === "log" || (this.curve.value === "auto" && heavy);
    const knee = log ? histogram.typical : undefined;
    const bytes = this.info.dtype === "uint8";
    const least = this.curve.value === "auto" ? this.info.negligible : 0;
    const centre = stats.mean ?? 0;
    return new Scale(
      { min, max, least, knee: least > limit ? undefined : knee, centre, panels, bytes },
      theme,
    );
  });

  readonly outliers = computed(() => {
    const { min, max, mean, std } = this.summary.value?.stats ?? {};
    const far = (value: number) => Math.abs(value - (mean ?? 0)) > OUTLIER * (std ?? 0);
    return [min ?? 0, max ?? 0].filter(far);
  });

  /** What is known of the cell under the pointer: its exact value, and the bounds of its group. */
  readonly reading = computed(() => {
    const index = this.focus.value;
    if (!index) return undefined;
    const at = (role: Role) => index[this.slicing.value.roles.indexOf(role)] ?? 0;
    const bounds = this.tiles.value.tiles
      .map((tile) => tile.find(at("grid"), at("rows"), at("columns")))
      .find(Boolean);
    const cells = this.cellRequests.value.map((request) => this.reply<string>(request)?.result);
    return { index, bounds, exact: cells.every(Boolean) ? cells.join(", ") : undefined };
  });

  /** Whether the kernel's value of that cell is not the one drawn, so that it was written since. */
  readonly outdated = computed(() => {
    const { exact = "", bounds } = this.reading.value ?? {};
    if (!this.info.live || !bounds || Number.isNaN(bounds[1])) return false;
    const value = Number(exact.replace("inf", "Infinity") || Number.NaN);
    // The text is the shortest that reads back in the tensor's dtype, which may not be a double.
    const slack = Number.isFinite(value) ? Math.abs(value) * 1e-6 + 1e-44 : 0;
    return exact === "nan" || value + slack < bounds[0] || value - slack > bounds[1];
  });

  reslice(slicing: Slicing): void {
    batch(() => {
      if (slicing.roles !== this.slicing.value.roles) this.camera.value = FIT;
      this.slicing.value = slicing;
      this.pinned.value = this.hovered.value = undefined;
      this.message.value = "";
    });
  }

  /** Zooms about a point of the heatmap, its middle by default, and then pans. */
  move(factor: number, point?: [number, number], [dx, dy] = [0, 0]): void {
    const geometry = this.geometry.value;
    if (!geometry) return;
    const [x, y] = point ?? [
      Math.min(geometry.width, geometry.x.total) / 2,
      Math.min(geometry.height, geometry.y.total) / 2,
    ];
    const zoom = Math.min(this.camera.value.zoom, geometry.maxZoom) * factor;
    this.camera.value = geometry.aim(
      zoom,
      [geometry.x.place(x), geometry.y.place(y)],
      x + dx,
      y + dy,
    );
  }

  /** Goes to a cell's slice, pins the cell and centres it. */
  reveal(index: number[], zoom: number): void {
    batch(() => {
      this.reslice({ ...this.slicing.value, index });
      this.pinned.value = index;
      const geometry = this.geometry.value;
      if (!geometry) return;
      const { width, height } = geometry;
      this.camera.value = geometry.aim(zoom, geometry.placeOf(index), width / 2, height / 2);
    });
  }

  async jump(landmark: Landmark, box = wholeBox(this.info.shape)): Promise<void> {
    const jump = ++this.jumps;
    this.message.value = "Searching…";
    const found = await this.loader.source
      .request<number[] | null>(this.ask("array_find", { box, landmark }))
      .then(
        ({ result }) =>
          result ??
          `No ${landmark === "nonfinite" ? "non-finite" : "ordinary"} value in this tensor.`,
      )
      .catch((error: Error) => error.message);
    if (jump !== this.jumps) return;
    if (typeof found === "string") this.message.value = found;
    else this.reveal(found, Infinity);
  }
}
