/** Notes in a page with no kernel: Download saves them, and leaving before that asks first. */

import { computed, signal } from "@preact/signals";
import { download } from "../app/download";
import type { Feature } from "../app/feature";
import { reason } from "../app/format";
import type { Notes } from "../generated/records/notes";
import { NO_NOTES } from "./model";
import { type Store, storeOf, type Typing } from "./store";

export interface NotesInFile {
  /** Options for `mount`. */
  state: { notes: Notes };
  features: Feature[];
  unsaved(): boolean;
  /** The notes as they are now, and what is being typed. */
  current(): { notes: Notes; typing?: Typing };
}

/**
 * `write` gives the whole file with other notes, or throws the reason why it cannot. `carried` is
 * what the page starts with in place of the file's own notes.
 */
export function notesInFile(
  notes: Notes,
  name: string,
  write: (notes: Notes) => Blob,
  carried: ReturnType<NotesInFile["current"]> = { notes },
): NotesInFile {
  let shown: Store | undefined;
  const current = () => (shown ? { notes: shown.notes.value, typing: shown.typing } : carried);
  const text = (notes: Notes) => JSON.stringify({ ...NO_NOTES, ...notes });
  const saved = signal(text(notes));
  const unsaved = () => text(current().notes) !== saved.value || !!shown?.hasDrafts.value;
  const feature: Feature = (app) => {
    const store = storeOf(app);
    shown = store;
    if (carried.typing) store.typing = carried.typing;
    const edited = computed(() => text(store.notes.value) !== saved.value);
    const warn = (event: Event) => unsaved() && event.preventDefault();
    window.addEventListener("beforeunload", warn, { signal: app.signal });
    function save() {
      try {
        download(name, write(store.notes.value));
        saved.value = text(store.notes.value);
        if (store.hasDrafts.value) {
          app.message.value = "The download lacks a draft that you have not posted.";
        }
      } catch (error) {
        app.message.value = `Not downloaded: ${reason(error)}.`;
      }
    }
    const Toolbar = () => (
      <button
        type="button"
        title="Save a copy of this file with its notes"
        class={edited.value ? "notes-unsaved" : ""}
        onClick={save}
      >
        {edited.value ? "Download (unsaved notes)" : "Download"}
      </button>
    );
    return { Toolbar };
  };
  return { state: { notes: carried.notes }, features: [feature], unsaved, current };
}

/** The notes of a report. Call it before changing the page, which is what Download saves. */
export function reportNotes(): Pick<NotesInFile, "state" | "features"> {
  const page = document.documentElement.cloneNode(true) as HTMLElement;
  const element = page.querySelector("#tl-notes");
  const name = decodeURIComponent(location.pathname.match(/[^/]+\.html?$/)?.[0] ?? "report.html");
  const { state, features } = notesInFile(
    JSON.parse(element?.textContent ?? "null") ?? NO_NOTES,
    name,
    (notes) => {
      if (!element) throw new Error("this page has no place for notes");
      // Without `<`, no text in a note can end the script element.
      element.textContent = JSON.stringify(notes).replaceAll("<", "\\u003c");
      return new Blob(["<!doctype html>\n", page.outerHTML], { type: "text/html" });
    },
  );
  return { state, features };
}
