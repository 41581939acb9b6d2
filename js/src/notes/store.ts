/** The notes of one explorer, what is being typed about them, and how they steer the graph. */

import { batch, computed, signal } from "@preact/signals";
import { reason } from "../app/format";
import type { App } from "../app/state";
import type { Anchor, Notes, Thread, View } from "../generated/records/notes";
import { NotesLink } from "./link";
import { checkLimits, isLost } from "./model";

export type Section = "views" | "steps" | "threads";
type Look = Omit<View, "id" | "title" | "note">;

/** What is being typed, which can move to another explorer. */
export interface Typing {
  drafts: Record<string, string>;
  target?: Anchor;
  author: string;
}

interface Deletion {
  list: Section;
  note: View | Thread;
  index: number;
  wasOpening: boolean;
  drafts: Typing["drafts"];
}

const stores = new WeakMap<App, Store>();

/** The panel and the Download button are separate features that share one store. */
export function storeOf(app: App): Store {
  const store = stores.get(app) ?? new Store(app);
  stores.set(app, store);
  return store;
}

export class Store {
  readonly link: NotesLink;
  readonly notes = computed(() => this.link.notes.value);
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
  /** The field that is to take the cursor. */
  readonly focus = signal("");
  readonly hasDrafts = computed(() => Object.values(this.drafts.value).some(Boolean));
  /** What Undo can bring back, the latest last. */
  readonly deletions = signal<Deletion[]>([]);

  constructor(readonly app: App) {
    this.link = new NotesLink(app);
  }

  get typing(): Typing {
    return { drafts: this.drafts.peek(), target: this.target.peek(), author: this.author.peek() };
  }

  set typing({ drafts, target, author }: Typing) {
    [this.drafts.value, this.target.value, this.author.value] = [drafts, target, author];
  }

  /** Makes a change and empties the form's drafts; past a limit it leaves both as they were. */
  edit(change: Partial<Notes>, form = ""): boolean {
    const notes = { ...this.notes.value, ...change };
    try {
      checkLimits(notes);
    } catch (error) {
      const cause = `Not saved: ${reason(error)}.`;
      if (form) this.refusal.value = { form, cause };
      else this.app.message.value = cause;
      return false;
    }
    batch(() => {
      this.link.write(notes);
      if (form) this.discard(form);
    });
    return true;
  }

  remove(list: Section, id: string): void {
    const { [list]: items, opening } = this.notes.value;
    const index = items.findIndex((note) => note.id === id);
    const [note, wasOpening, drafts] = [items[index], opening === id, this.drafts.value];
    const change = { [list]: items.toSpliced(index, 1), opening: wasOpening ? null : opening };
    if (note && this.edit(change, id)) {
      this.deletions.value = [...this.deletions.value, { list, note, index, wasOpening, drafts }];
    }
  }

  /** Brings back the note that was deleted last. Edits made since then stay. */
  undo(): void {
    const last = this.deletions.value.at(-1);
    if (!last) return;
    const { list, note, index, wasOpening, drafts } = last;
    const others = this.notes.value[list].filter(({ id }) => id !== note.id);
    const opening = wasOpening ? note.id : this.notes.value.opening;
    if (!this.edit({ [list]: others.toSpliced(index, 0, note), opening })) return;
    const own = Object.entries(drafts).filter(([name]) => name.startsWith(`${note.id}/`));
    this.drafts.value = { ...this.drafts.value, ...Object.fromEntries(own) };
    this.deletions.value = this.deletions.value.slice(0, -1);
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
