/** The notes of one explorer, what is being typed about them, and how they steer the graph. */

import { batch, computed, signal } from "@preact/signals";
import { reason } from "../app/format";
import type { App } from "../app/state";
import type { Anchor, Notes, View } from "../generated/records/notes";
import { checkLimits, isLost, NO_NOTES } from "./model";

export type Section = "views" | "steps" | "threads";
type Look = Omit<View, "id" | "title" | "note">;

const stores = new WeakMap<App, Store>();

/** The panel and the Download button are separate features that share one store. */
export function storeOf(app: App): Store {
  const store = stores.get(app) ?? new Store(app);
  stores.set(app, store);
  return store;
}

export class Store {
  readonly notes = computed((): Notes => ({ ...NO_NOTES, ...this.shared.value }));
  readonly section = signal<Section>("views");
  /** Unsent text by field. It lives here so that it outlasts a change of tab or selection. */
  readonly drafts = signal<Record<string, string>>({});
  /** What the discussion being drafted is about, fixed when the draft began. */
  readonly target = signal<Anchor>();
  readonly author = signal("");
  /** The ids of the view being edited and of the walkthrough's current step. */
  readonly editing = signal("");
  readonly playing = signal("");
  /** The id of the view or step that was last shown. */
  readonly shown = signal("");
  /** Why the last edit was refused, and in which form. */
  readonly refusal = signal<{ form: string; cause: string }>();
  readonly deletion = signal<{ before: Notes; after: Notes }>();
  private readonly shared;

  constructor(readonly app: App) {
    this.shared = app.synced<Partial<Notes>>("notes");
  }

  /** Makes a change and empties the form's drafts; past a limit it leaves both as they were. */
  edit(change: Partial<Notes>, form = ""): boolean {
    const notes = { ...this.notes.value, ...change };
    try {
      checkLimits(notes);
    } catch (error) {
      this.refusal.value = { form, cause: `Not saved: ${reason(error)}.` };
      return false;
    }
    batch(() => {
      this.shared.value = notes;
      this.deletion.value = undefined;
      if (form) this.discard(form);
    });
    return true;
  }

  remove(change: Partial<Notes>): void {
    const before = this.notes.value;
    if (this.edit(change)) this.deletion.value = { before, after: this.notes.value };
  }

  discard(form: string): void {
    const kept = Object.entries(this.drafts.value).filter(([name]) => !name.startsWith(`${form}/`));
    this.drafts.value = Object.fromEntries(kept);
    this.refusal.value = undefined;
  }

  open(section: Section): void {
    this.section.value = section;
    this.app.panel.value = "Notes";
  }

  /** The selected node or edge. A fold or a group is not part of the model, so it is neither. */
  async selected(): Promise<Anchor | null> {
    const [place, edge] = [this.app.selection.value, this.app.edge.value];
    if (!place || place.kind === "group" || !place.key) return null;
    const consumer = edge && (await this.app.find(edge.to));
    if (consumer) return { kind: "edge", key: consumer.key, source: place.key };
    return { kind: place.kind, key: place.key };
  }

  async look(): Promise<Look> {
    const { open, unfolded, hidePlumbing, camera } = this.app.view();
    return {
      camera,
      open: open.map((key) => ({ kind: "call", key })),
      unfolded,
      hide_plumbing: hidePlumbing,
      selection: await this.selected(),
    };
  }

  async show({ id, camera, open, selection, unfolded = [], hide_plumbing }: View): Promise<void> {
    this.shown.value = id;
    const { x, y, zoom, outdated } = camera;
    const target = selection && !isLost(selection) ? selection : undefined;
    const selected = target?.source || target?.key || "";
    await this.app.restore({
      selected,
      open: open.filter((anchor) => !isLost(anchor)).map(({ key }) => key),
      unfolded,
      hidePlumbing: !!hide_plumbing,
      camera: { x, y, zoom },
    });
    if (outdated) return target ? this.reveal(target) : this.app.fit(true);
    const edge = target && (await this.edgeOf(target));
    if (edge) this.app.edge.value = edge;
  }

  async reveal(anchor: Anchor): Promise<void> {
    const edge = await this.edgeOf(anchor);
    await (edge ? this.app.selectEdge(edge.from, edge.to) : this.app.select(anchor.key));
  }

  play(step: View | undefined): void {
    this.playing.value = step?.id ?? "";
    if (step) this.show(step).catch(this.app.report);
  }

  private async edgeOf({ kind, key, source = "" }: Anchor) {
    if (kind !== "edge") return;
    const [from, to] = await Promise.all([this.app.find(source), this.app.find(key)]);
    return from && to ? { from: from.index, to: to.index } : undefined;
  }
}
