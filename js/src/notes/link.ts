/** Where edits go: into the page's state, or to the kernel, which may take its time to answer. */

import { batch, computed, signal } from "@preact/signals";
import { reason } from "../app/format";
import type { App } from "../app/state";
import type { Notes } from "../generated/records/notes";
import { NO_NOTES } from "./model";

export class NotesLink {
  readonly notes = computed(
    (): Notes => this.ahead.value ?? { ...NO_NOTES, ...this.app.synced<Notes>("notes").value },
  );
  /** How many edits the kernel has not answered yet. */
  readonly waiting = signal(0);
  /** Why the kernel did not take an edit. */
  readonly failure = signal("");
  /** The notes with those edits, which are shown meanwhile. */
  private readonly ahead = signal<Notes>();
  /** The notes as they were before the first refused edit, so that the next one sends it again. */
  private beforeFailure?: Notes;

  constructor(private readonly app: App) {}

  write(edited: Notes): void {
    if (this.app.live) void this.send(this.beforeFailure ?? this.notes.peek(), edited);
    else this.app.synced<Notes>("notes").value = edited;
  }

  private async send(base: Notes, edited: Notes): Promise<void> {
    this.beforeFailure = undefined;
    this.failure.value = "";
    this.ahead.value = edited;
    this.waiting.value += 1;
    try {
      await this.app.source.peek().request({ type: "notes_edit", base, edited });
      // Jupyter applies the new state of the trait a moment after it hands us the answer.
      await new Promise((resolve) => setTimeout(resolve));
    } catch (error) {
      this.beforeFailure ??= base;
      this.failure.value = reason(error);
    }
    batch(() => {
      this.waiting.value -= 1;
      if (!this.waiting.value && !this.failure.value) this.ahead.value = undefined;
    });
  }
}
