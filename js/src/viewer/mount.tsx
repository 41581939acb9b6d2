/** The viewer page: opens a snapshot, compares it with an older one, or moves its notes to a newer. */

import { signal } from "@preact/signals";
import { render } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import { counted, reason } from "../app/format";
import { mount } from "../app/mount";
import type { App } from "../app/state";
import { mountComparison } from "../compare/mount";
import type { Snapshot } from "../generated/export/snapshots";
import type { Notes } from "../generated/records/notes";
import { type NotesInFile, notesInFile } from "../notes/file";
import { changed, countOf, isLost, marksOf } from "../notes/model";
import { EmbeddedSource } from "../sources/embedded";
import { Carrier } from "./carry";
import { compareSnapshots } from "./changes";
import { Graph, groupBy } from "./graph";
import { Pairs } from "./pairs";
import { readSnapshot, writeSnapshot } from "./read";
import type { Schema } from "./schema";

/** An explorer, which keeps all of its state while another one is on screen. */
interface Pane {
  name: string;
  element: HTMLElement;
  start(): App;
  app?: App;
}

interface Opened extends Pane {
  snapshot: Snapshot;
  notes: NotesInFile;
}

/** What each button does with its file, and the words for a failure. */
const ACTIONS = {
  open: { run: open, verb: "open" },
  compare: { run: compare, verb: "compare with" },
  update: { run: update, verb: "update to" },
};
type Action = keyof typeof ACTIONS;

const opened = signal<Opened>();
const comparison = signal<Pane & { after: string; swap(): void }>();
const carriedOver = signal("");
/** Takes back the last update of the architecture. */
const undoUpdate = signal<() => void>();
const reading = signal("");
const problem = signal("");
const dragging = signal(false);
let latest: File | undefined;

/** The page's data is the JSON Schema of a snapshot. */
export function mountViewer(host: HTMLElement, schema: unknown): void {
  const take = (files: FileList | null, action: Action = "open") =>
    takeFile([...(files ?? [])], action, schema as Schema);
  for (const type of ["dragover", "dragleave", "drop"] as const) {
    window.addEventListener(type, (event) => {
      // Text that is dragged into a note is none of our business.
      if (!event.dataTransfer?.types.includes("Files")) return;
      event.preventDefault();
      dragging.value = type === "dragover";
      if (type === "drop") take(event.dataTransfer.files);
    });
  }
  render(<Viewer take={take} />, host);
}

/** What is on screen is replaced only once the new file is known to be sound. */
async function takeFile([file, ...others]: File[], action: Action, schema: Schema): Promise<void> {
  if (!file) return;
  latest = file;
  [reading.value, problem.value] = [file.name, ""];
  const { run, verb } = ACTIONS[action];
  try {
    if (others.length) throw new Error("drop one file at a time");
    const snapshot = await readSnapshot(file, schema);
    if (latest === file) run(file.name, snapshot, opened.value);
  } catch (error) {
    if (latest === file) problem.value = `Cannot ${verb} ${file.name}: ${reason(error)}`;
  } finally {
    if (latest === file) reading.value = "";
  }
}

function open(name: string, snapshot: Snapshot, current?: Opened): void {
  const question = `Your notes have not been downloaded. Discard them and open ${name}?`;
  if (!current?.notes.unsaved() || confirm(question)) show(name, snapshot);
}

type Named = Pick<Opened, "name" | "snapshot">;

function compare(name: string, snapshot: Snapshot, current?: Named): void {
  if (!current) return;
  const [before, after] = [snapshot, current.snapshot];
  const view = compareSnapshots(pairsOf(before, after));
  const element = document.createElement("div");
  function start() {
    const app = mountComparison(element, { before, after, view }, "100%");
    app.panel.value = "Changes";
    return app;
  }
  const swap = () => compare(current.name, after, { name, snapshot });
  closeComparison();
  comparison.value = { name, element, start, after: current.name, swap };
}

const pairsOf = (before: Snapshot, after: Snapshot) =>
  new Pairs([new Graph(before), new Graph(after)]);

/** The notes and the drafts of what is open, anchored in another snapshot. */
function carried(from: Opened, to: Snapshot) {
  const carrier = new Carrier(pairsOf(from.snapshot, to));
  const { notes, typing } = from.notes.current();
  const target = typing?.target && carrier.anchor(typing.target);
  return { notes: carrier.notes(notes), typing: typing && { ...typing, target } };
}

function update(name: string, snapshot: Snapshot, current?: Opened): void {
  if (!current) return;
  if (countOf(snapshot.notes)) {
    throw new Error(
      "it has notes of its own, and one set would be dropped. Choose a snapshot that has none.",
    );
  }
  const [written, moved] = [current.notes.current().notes, carried(current, snapshot)];
  const [was, marks] = [marksOf(written), marksOf(moved.notes)];
  const attached = was.filter((anchor) => !isLost(anchor)).length;
  const lost = marks.filter((anchor, nth) => isLost(anchor) && !isLost(was[nth] ?? anchor)).length;
  const question =
    `${lost} of ${counted(attached, "note")} would have no target in ${name}. It may be another ` +
    "model. Update to it all the same?";
  if (lost > attached / 2 && !confirm(question)) return;
  show(name, snapshot, moved);
  const tally = [...groupBy(marks, ({ status }) => status)].map(
    ([status, { length }]) => `${length} ${status}`,
  );
  carriedOver.value = countOf(moved.notes)
    ? `Notes carried over from ${current.name}${tally.length ? ": " : ""}${tally.join(", ")}. Download to keep them.`
    : `${current.name} had no notes to carry over.`;
  undoUpdate.value = () => {
    const now = opened.value as Opened;
    const back = carried(now, current.snapshot);
    back.notes = withOldAnchors(back.notes, now.notes.current().notes, moved.notes, written);
    show(current.name, current.snapshot, back);
  };
}

/**
 * `back` has all that was written since an update made `moved` of `written`. Where `latest` has a
 * note at the place that the update gave it, the note gets its old place again.
 */
function withOldAnchors(back: Notes, latest: Notes, moved: Notes, written: Notes): Notes {
  const restored = { ...back };
  for (const list of ["views", "steps", "threads"] as const) {
    for (const [nth, old] of written[list].entries()) {
      const [given, now] = [moved[list][nth], latest[list].find(({ id }) => id === old.id)];
      const placed = (note?: object) => {
        const { anchor, camera, selection, open, unfolded } = Object(note);
        return anchor ? { anchor } : { camera, selection, open, unfolded };
      };
      if (JSON.stringify(placed(given)) === JSON.stringify(placed(now))) {
        Object.assign(restored, {
          [list]: changed<{ id: string }>(restored[list], old.id, placed(old) as object),
        });
      }
    }
  }
  return restored;
}

function show(name: string, snapshot: Snapshot, carried?: Parameters<typeof notesInFile>[3]) {
  const write = (edited: Snapshot["notes"]) => writeSnapshot({ ...snapshot, notes: edited });
  const notes = notesInFile(snapshot.notes, name, write, carried);
  const element = document.createElement("div");
  const { state, features } = notes;
  function start() {
    const app = mount(element, new EmbeddedSource(snapshot), { height: "100%", state, features });
    if (carried) app.panel.value = "Notes";
    return app;
  }
  closeComparison();
  opened.value?.app?.dispose();
  opened.value = { name, snapshot, notes, element, start };
  [carriedOver.value, undoUpdate.value] = ["", undefined];
  document.title = name;
}

function closeComparison(): void {
  comparison.value?.app?.dispose();
  comparison.value = undefined;
}

function Viewer({ take }: { take(files: FileList | null, action: Action): void }) {
  const picker = useRef<HTMLInputElement>(null);
  const action = useRef<Action>("open");
  const button = (text: string, chosen: Action) => (
    <button
      type="button"
      onClick={() => {
        action.current = chosen;
        picker.current?.click();
      }}
    >
      {text}
    </button>
  );
  const [shown, older] = [opened.value, comparison.value];
  const { name, ops, outcome, notices } = shown?.snapshot.document ?? {};
  return (
    <div class={dragging.value ? "viewer dragging" : "viewer"} aria-busy={!!reading.value}>
      <header>
        <div>
          <h1>
            {name ?? "Snapshot viewer"}{" "}
            {shown && (
              <small>{`${shown.name} · ${counted(ops?.length ?? 0, "op")} · ${outcome} capture`}</small>
            )}
          </h1>
          <ul>
            {notices?.map(({ text }) => (
              <li key={text}>{text}</li>
            ))}
          </ul>
        </div>
        <output>{reading.value && `Checking ${reading.value}…`}</output>
        {shown && button("Compare with…", "compare")}
        {shown && button("Update architecture…", "update")}
        {button("Open a snapshot…", "open")}
        <input
          ref={picker}
          type="file"
          hidden
          onChange={({ currentTarget }) => {
            take(currentTarget.files, action.current);
            action.current = "open";
            // So that the same file can be chosen again.
            currentTarget.value = "";
          }}
        />
      </header>
      {problem.value && <div role="alert">{problem.value}</div>}
      {older ? (
        <div class="context">
          <span>
            Before is <b>{older.name}</b> and After is <b>{older.after}</b>.
          </span>
          <button type="button" onClick={older.swap}>
            Swap
          </button>
          <button type="button" onClick={closeComparison}>
            Close comparison
          </button>
        </div>
      ) : (
        carriedOver.value && (
          <div class="context">
            <output>{carriedOver.value}</output>
            <button type="button" onClick={undoUpdate.value}>
              Undo the update
            </button>
          </div>
        )
      )}
      {shown ? (
        <Stage pane={older ?? shown} />
      ) : (
        <main>
          <div class="empty">
            <strong>Drop a snapshot here</strong>
            <p>
              Write one with <code>tl.export.snapshot(log, "model.lens.json")</code>. It is read on
              this computer and sent nowhere.
            </p>
          </div>
        </main>
      )}
    </div>
  );
}

function Stage({ pane }: { pane: Pane }) {
  const main = useRef<HTMLElement>(null);
  useLayoutEffect(() => {
    main.current?.replaceChildren(pane.element);
    pane.app ??= pane.start();
  }, [pane]);
  return <main ref={main} key="stage" />;
}
