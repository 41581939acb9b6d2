/** Notes in a page with no kernel: Download saves them, and leaving before that asks first. */

import { computed, type ReadonlySignal, signal } from "@preact/signals";
import { download } from "../app/download";
import type { Feature } from "../app/feature";
import { reason } from "../app/format";
import type { Notes } from "../generated/records/notes";
import { NO_NOTES } from "./model";
import { storeOf } from "./store";

export interface NotesInFile {
  /** Options for `mount`. */
  state: { notes: Notes };
  features: Feature[];
  unsaved(): boolean;
}

/** `write` gives the whole file with other notes, or throws the reason why it cannot. */
export function notesInFile(
  notes: Notes,
  name: string,
  write: (notes: Notes) => Blob,
): NotesInFile {
  let unsaved: ReadonlySignal<boolean> | undefined;
  const feature: Feature = (app) => {
    const store = storeOf(app);
    const saved = signal(store.notes.peek());
    const edited = computed(
      () => JSON.stringify(store.notes.value) !== JSON.stringify(saved.value),
    );
    unsaved = computed(() => edited.value || Object.values(store.drafts.value).some(Boolean));
    const warn = (event: Event) => unsaved?.value && event.preventDefault();
    window.addEventListener("beforeunload", warn, { signal: app.signal });
    function save() {
      try {
        download(name, write(store.notes.value));
        saved.value = store.notes.value;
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
  return { state: { notes }, features: [feature], unsaved: () => !!unsaved?.value };
}

/** The notes of a report. Call it before changing the page, which is what Download saves. */
export function reportNotes(): Omit<NotesInFile, "unsaved"> {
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
