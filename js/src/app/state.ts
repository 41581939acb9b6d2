/** The state of one view of the explorer, and everything that can be done to it. */

import { batch, computed, effect, type Signal, signal, untracked } from "@preact/signals";
import type { ComponentType } from "preact";
import { Choices } from "../array/choices";
import type { Details, Node, Overview, Place, Scope } from "../generated/graph/schema";
import { Camera, type Centre } from "../graph/camera";
import { draw, holds, shapeFor } from "../graph/drawing";
import type { Presence } from "../graph/links";
import type { KernelStatus } from "../sources/kernel";
import type { Request, Source } from "../sources/source";
import type { Feature, Plugin } from "./feature";
import { reason } from "./format";
import type { OpSet } from "./opset";
import { Scopes } from "./scopes";

/** "Expand all" stops at this many nodes, past which a picture is slow and says nothing. */
const MAX_EXPANDED = 400;
const STOPPED = `Stopped near ${MAX_EXPANDED} nodes`;

export interface Options {
  height?: number | string;
  /** The first values of `App.synced`. */
  state?: Record<string, unknown>;
  features?: Feature[];
  /** Whether the source has tensors for the array viewer; if not, `Value` takes its place. */
  values?: boolean;
  Value?: ComponentType<{ details: Details }>;
  kernel?: { status: Signal<KernelStatus>; sync(name: string, value: Signal<unknown>): void };
}

export interface ViewState {
  selected: string;
  /** The keys of the open module calls, and of the open folds and groups. */
  open: string[];
  unfolded: string[];
  hidePlumbing: boolean;
  camera: Centre;
}

export interface Focus {
  ops: OpSet;
  title: string;
  mode: "dim" | "only";
}

export class App {
  readonly source: Signal<Source>;
  readonly overview = signal<Overview>();
  /** The open scopes by id. */
  readonly open = signal<ReadonlyMap<string, Scope>>(new Map());
  readonly selection = signal<Place>();
  readonly edge = signal<{ from: number; to: number }>();
  readonly details = signal<Details>();
  readonly detailsError = signal("");
  readonly hidePlumbing = signal(false);
  readonly overlay = signal("");
  readonly focus = signal<Focus>();
  readonly panel = signal("Inspector");
  readonly message = signal("");
  readonly dark = signal(false);
  /** The attribute of the root variable that holds the trace on show, such as `.after`. */
  readonly member = signal("");
  /** The variable that expressions start with. With none it is a gap, which Python refuses. */
  readonly root = computed(() => this.synced<string>("root").value || "…");
  readonly arrayChoices = new Choices();
  readonly camera = new Camera();
  readonly drawing = computed(() => {
    const root = this.overview.value?.root;
    return root && draw(root, this.open.value, (node) => this.presenceOf(node));
  });
  /** The selection's shape, or that of the closed box it is in. */
  readonly selectedShape = computed(() => {
    const [drawing, place] = [this.drawing.value, this.selection.value];
    return drawing && place && shapeFor(drawing, place);
  });
  /** The selection's own node, unless a box has been closed over it. */
  readonly selectedNode = computed(() => {
    const [node, place] = [this.selectedShape.value?.node, this.selection.value];
    return node && place && holds(place, node) ? node : undefined;
  });
  plugins: Plugin[] = [];
  readonly live: boolean;
  private readonly lifetime = new AbortController();
  readonly signal = this.lifetime.signal;
  private readonly shared = new Map<string, Signal<unknown>>();
  private scopes?: Scopes;
  // Changes to what is open wait their turn, so that each starts from the result of the last.
  private turn: Promise<unknown> = Promise.resolve();

  constructor(
    source: Source,
    readonly options: Options = {},
  ) {
    this.source = signal(source);
    this.live = !!options.kernel;
    const selected = this.synced<string>("selected");
    this.load(source, selected.peek() || undefined);
    this.effect(() => this.fetchDetails(this.source.value, this.selection.value));
    let restricted = false;
    this.effect(() => {
      // Dropping nodes, or bringing them back, can leave the camera over nothing.
      const was = restricted;
      restricted = this.focus.value?.mode === "only";
      if (was || restricted) untracked(() => this.showSelection() || this.fit(true));
    });
    let known = selected.peek();
    this.effect(() => {
      if (selected.value === known) return;
      known = selected.value;
      if (known !== keyOf(this.selection.peek())) untracked(() => this.select(known ?? ""));
    });
  }

  /** Shows another source, with the same modules open where it has them. */
  load(source: Source, key?: string | number): Promise<unknown> {
    return this.inTurn(async () => {
      const { result: overview } = await source.request<Overview>({ type: "graph_overview" });
      const first = !this.scopes;
      const scopes = new Scopes(source, overview);
      const given = key === undefined || key === overview.selected?.key;
      const place = given ? overview.selected : key === "" ? null : await find(source, key);
      const keys = new Set(this.openBoxes().map((box) => box.key));
      const sent = new Set(overview.scopes.map((scope) => scope.id));
      const open = await scopes.open(
        (box) => (first ? sent.has(box.scope ?? "") : keys.has(box.key)) || leadsTo(box, place),
      );
      this.scopes = scopes;
      batch(() => {
        this.source.value = source;
        this.overview.value = overview;
        this.open.value = open;
        this.focus.value = this.details.value = undefined;
        this.pick(place ?? undefined);
      });
      if (first) this.fit(true);
      this.showSelection();
      if (overview.lacks_totals) this.addTotals(source, overview).catch(this.report);
    });
  }

  /** A very large trace sends its first picture before it has added up the ops in each box. */
  private async addTotals(source: Source, overview: Overview): Promise<void> {
    // The kernel would compete with the drawing of that picture.
    await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    const ask = async <T>(request: Request) => (await source.request<T>(request)).result;
    const whole = ask<Overview>({ type: "graph_overview", anew: true });
    const filled = overview.scopes.map(async ({ id, nodes }) => {
      const scope = await ask<Scope>({ type: "graph_scope", scope: id });
      for (const [at, node] of nodes.entries()) Object.assign(node, scope.nodes[at]);
    });
    const [{ root }] = await Promise.all([whole, ...filled]);
    if (this.overview.peek() !== overview) return;
    this.overview.value = { ...overview, root, lacks_totals: false };
  }

  find(key: string | number): Promise<Place | null> {
    return find(this.source.peek(), key);
  }

  /** Selects what is already on screen. */
  pick(place: Place | undefined, edge?: { from: number; to: number }): void {
    const drawing = this.drawing.peek();
    const change = () => {
      this.selection.value = place;
      this.edge.value = edge;
      this.synced<string>("selected").value = keyOf(place);
    };
    // A hidden view shows only while it is selected, so even this can change the picture.
    this.steadily(change, drawing && place && shapeFor(drawing, place)?.node);
  }

  /** Opens the way to a place and selects it. `keep` names the scopes that stay open. */
  async select(target: string | number | Place, keep?: ReadonlySet<string>): Promise<boolean> {
    const found = await this.inTurn(async () => {
      if (target === "") return this.pick(undefined) ?? true;
      const place = typeof target === "object" ? target : await this.find(target);
      if (!place) return false;
      const stays = keep ?? this.open.peek();
      await this.arrange((box) => stays.has(box.scope ?? "") || leadsTo(box, place));
      this.pick(place);
      this.showSelection();
      return true;
    });
    return !!found;
  }

  async selectEdge(from: number, to: number): Promise<void> {
    if ((await this.select(to)) && (await this.select(from))) this.edge.value = { from, to };
  }

  /** Opens or closes a box. Its top stays where it is, unless the box would then be off the screen. */
  toggle(node: Node): Promise<unknown> {
    return this.inTurn(async () => {
      const open = this.open.peek();
      await this.arrange(({ scope = "" }) => open.has(scope) !== (scope === node.scope), node);
      const shape = this.drawing.peek()?.shapes.find((each) => each.node === node);
      if (shape) this.camera.follow(shape);
    });
  }

  expandAll(): Promise<unknown> {
    return this.inTurn(async () => {
      await this.arrange(() => true, undefined, MAX_EXPANDED);
      const closed = this.drawing.peek()?.shapes.filter(({ node, inner }) => node.scope && !inner);
      if (closed?.length) {
        this.message.value = `${STOPPED}: ${closed.length} ${closed.length > 1 ? "boxes are" : "box is"} still closed.`;
      }
      this.fit(true);
      this.showSelection();
    });
  }

  collapseAll(): Promise<unknown> {
    return this.inTurn(() => this.arrange(() => false).then(() => this.fit(true)));
  }

  fit(readable = false): void {
    const drawing = this.drawing.peek();
    const first = drawing?.shapes.find(({ inner }) => !inner);
    if (drawing) this.camera.fit(drawing, readable ? first : undefined);
  }

  /** Makes a change to the picture, keeping `anchor` (or the selection) still on screen. */
  steadily(change: () => void, anchor = this.selectedShape.peek()?.node): void {
    const locate = () => this.drawing.peek()?.shapes.find(({ node }) => node === anchor);
    const [before, whole] = [locate(), this.drawing.peek()];
    // One batch, so that no frame shows the new picture from the old place.
    batch(() => {
      change();
      const after = locate();
      const [a, b] = before && after ? [before, after] : [whole, this.drawing.peek()];
      if (a && b) this.camera.moveBy(b.x + b.width / 2 - a.x - a.width / 2, b.y - a.y);
    });
  }

  view(): ViewState {
    const keys = (modules: boolean) =>
      this.openBoxes()
        .filter((box) => (box.kind === "module") === modules)
        .map((box) => box.key);
    return {
      selected: keyOf(this.selection.peek()),
      open: keys(true),
      unfolded: keys(false),
      hidePlumbing: this.hidePlumbing.peek(),
      camera: this.camera.centre.peek(),
    };
  }

  restore(view: ViewState): Promise<unknown> {
    return this.inTurn(async () => {
      const keys = new Set([...view.open, ...view.unfolded]);
      const place = view.selected ? await this.find(view.selected) : null;
      await this.arrange((box) => keys.has(box.key));
      // In a changed model the folds have other keys, and must be opened to reach the modules.
      const shown = new Set(this.openBoxes().map((box) => box.key));
      const lost = view.open.filter((key) => !shown.has(key)).map((key) => this.find(key));
      const places = await Promise.all(lost);
      await this.arrange((box) => keys.has(box.key) || places.some((it) => leadsTo(box, it)));
      this.hidePlumbing.value = view.hidePlumbing;
      this.pick(place ?? undefined);
      this.camera.moveTo(view.camera);
    });
  }

  /** State that is shared with the widget's trait of this name, when there is a kernel. */
  synced<T>(name: string): Signal<T | undefined> {
    let value = this.shared.get(name);
    if (!value) {
      const created = signal(this.options.state?.[name]);
      untracked(() => this.options.kernel?.sync(name, created));
      this.shared.set(name, created);
      value = created;
    }
    return value as Signal<T | undefined>;
  }

  /** Python that evaluates to the record with this key, once `root` is a variable. */
  expression(key: string, table = ""): string {
    const quoted = `'${JSON.stringify(key).slice(1, -1).replaceAll("'", "\\'")}'`;
    return `${this.root.value}${this.member.value}${table}[${quoted}]`;
  }

  /** An effect that ends with this view. */
  effect(run: () => unknown): void {
    this.signal.addEventListener("abort", effect(run as () => void));
  }

  readonly report = (error: unknown): undefined => {
    this.message.value = reason(error);
  };

  dispose(): void {
    this.lifetime.abort();
  }

  private inTurn<T>(task: () => Promise<T>): Promise<T | undefined> {
    const done = this.turn.then(task).catch(this.report);
    this.turn = done;
    return done;
  }

  private async arrange(wanted: (box: Node) => boolean, anchor?: Node, maxNodes?: number) {
    const open = await this.scopes?.open(wanted, maxNodes);
    // That notice counts the closed boxes, which are about to change.
    if (this.message.peek().startsWith(STOPPED)) this.message.value = "";
    this.steadily(() => {
      if (open) this.open.value = open;
    }, anchor);
  }

  private openBoxes(): Node[] {
    const open = this.open.peek();
    return [...open.values()].flatMap(({ nodes }) =>
      nodes.filter((it) => open.has(it.scope ?? "")),
    );
  }

  private showSelection(): boolean {
    const [shape, drawing] = [this.selectedShape.peek(), this.drawing.peek()];
    if (shape && drawing) this.camera.show(shape, drawing);
    return !!shape;
  }

  private presenceOf(node: Node): Presence {
    const focus = this.focus.value;
    if (focus?.mode === "only" && !focus.ops.has(node.start, node.stop)) return "dropped";
    if (!node.plumbing || !this.hidePlumbing.value || node.health === "bad") return "shown";
    const selection = this.selection.value;
    return selection && holds(node, selection) ? "shown" : "bridged";
  }

  /** Asks for the selection's records. Returns the cancelling, for when the selection moves on. */
  private fetchDetails(source: Source, place: Place | undefined) {
    this.detailsError.value = "";
    if (!place || place.kind === "group") {
      this.details.value = undefined;
      return;
    }
    const stale = new AbortController();
    const request = { type: "graph_details", kind: place.kind, index: place.index };
    source.request<Details>(request, stale.signal).then(
      ({ result }) => {
        this.details.value = result;
      },
      (error) => {
        if (stale.signal.aborted) return;
        this.details.value = undefined;
        this.detailsError.value = reason(error);
      },
    );
    return () => stale.abort();
  }
}

/** Folds and groups are ours, not the model's, so they have no key that others could use. */
const keyOf = (place?: Place) => (place && place.kind !== "group" ? place.key : "");

/** Whether a box has to be open for the place to show. */
function leadsTo(box: Node, place?: Place | null): boolean {
  if (!place || !holds(box, place) || box.key === place.key) return false;
  // Of boxes around the very same ops, the outer calls began first.
  return !holds(place, box) || (box.call ?? Infinity) < place.index;
}

async function find(source: Source, key: string | number): Promise<Place | null> {
  return (await source.request<Place | null>({ type: "graph_find", key })).result;
}
