/** The viewer page: opens a snapshot by picker or drop, and shows it in the explorer. */

import { signal } from "@preact/signals";
import { render } from "preact";
import { useEffect, useRef } from "preact/hooks";
import { reason } from "../app/format";
import { mount } from "../app/mount";
import type { Snapshot } from "../generated/export/snapshots";
import { type NotesInFile, notesInFile } from "../notes/file";
import { EmbeddedSource } from "../sources/embedded";
import { readSnapshot, writeSnapshot } from "./read";
import type { Schema } from "./schema";

interface Opened {
  name: string;
  snapshot: Snapshot;
  notes: NotesInFile;
}

const opened = signal<Opened>();
const reading = signal("");
const problem = signal("");
const dragging = signal(false);
let latest: File | undefined;

/** The page's data is the JSON Schema of a snapshot. */
export function mountViewer(host: HTMLElement, schema: unknown): void {
  const open = (files?: FileList | null) => openFile([...(files ?? [])], schema as Schema);
  for (const type of ["dragover", "dragleave", "drop"] as const) {
    window.addEventListener(type, (event) => {
      // Text that is dragged into a note is none of our business.
      if (!event.dataTransfer?.types.includes("Files")) return;
      event.preventDefault();
      dragging.value = type === "dragover";
      if (type === "drop") open(event.dataTransfer.files);
    });
  }
  render(<Viewer open={open} />, host);
}

/** What is on screen is replaced only once the new file is known to be sound. */
async function openFile([file, ...others]: File[], schema: Schema): Promise<void> {
  if (!file) return;
  latest = file;
  [reading.value, problem.value] = [file.name, ""];
  try {
    if (others.length) throw new Error("drop one file at a time");
    const snapshot = await readSnapshot(file, schema);
    const question = `Your notes have not been downloaded. Discard them and open ${file.name}?`;
    if (latest !== file || (opened.value?.notes.unsaved() && !confirm(question))) return;
    const notes = notesInFile(snapshot.notes, file.name, (edited) =>
      writeSnapshot({ ...snapshot, notes: edited }),
    );
    opened.value = { name: file.name, snapshot, notes };
    document.title = file.name;
  } catch (error) {
    if (latest === file) problem.value = `Cannot open ${file.name}: ${reason(error)}`;
  } finally {
    if (latest === file) reading.value = "";
  }
}

function Viewer({ open }: { open(files: FileList | null): void }) {
  const picker = useRef<HTMLInputElement>(null);
  const shown = opened.value;
  const { name, ops, outcome, notices } = shown?.snapshot.document ?? {};
  return (
    <div class={dragging.value ? "viewer dragging" : "viewer"} aria-busy={!!reading.value}>
      <header>
        <div>
          <h1>
            {name ?? "Snapshot viewer"}{" "}
            {shown && (
              <small>{`${shown.name} · ${ops?.length.toLocaleString("en")} ops · ${outcome} capture`}</small>
            )}
          </h1>
          <ul>
            {notices?.map(({ text }) => (
              <li key={text}>{text}</li>
            ))}
          </ul>
        </div>
        <output>{reading.value && `Checking ${reading.value}…`}</output>
        <button type="button" onClick={() => picker.current?.click()}>
          Open a snapshot…
        </button>
        <input
          ref={picker}
          type="file"
          accept=".json"
          hidden
          onChange={({ currentTarget }) => {
            open(currentTarget.files);
            // So that the same file can be chosen again.
            currentTarget.value = "";
          }}
        />
      </header>
      {problem.value && <div role="alert">{problem.value}</div>}
      {shown ? (
        <Graph {...shown} />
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

function Graph({ snapshot, notes: { state, features } }: Opened) {
  const element = useRef<HTMLElement>(null);
  useEffect(() => {
    if (!element.current) return;
    const source = new EmbeddedSource(snapshot);
    const app = mount(element.current, source, { height: "100%", state, features });
    return () => app.dispose();
  }, [snapshot, state, features]);
  return <main ref={element} />;
}
