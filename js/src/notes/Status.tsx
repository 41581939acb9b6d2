/** In a notebook: what Python or a file lacks of what was typed, and notes that could be carried. */

import { untracked, useSignal, useSignalEffect } from "@preact/signals";
import { useRef } from "preact/hooks";
import { counted } from "../app/format";
import { Link } from "./parts";
import type { Store, Typing } from "./store";

export function Status({ store }: { store: Store }) {
  const { app, link } = store;
  const saved = app.synced<{ file?: string }>("notes_saved");
  const lacking = useSignal("");
  const known = useRef(saved.peek());
  useSignalEffect(() => {
    if (saved.value === known.current) return;
    known.current = saved.value;
    // The kernel works in order, so an edit that is unanswered now came after the save began.
    lacking.value = untracked(() => {
      const unsent = link.waiting.value || link.failure.value;
      if (!unsent && !store.hasDrafts.value) return "";
      const what = unsent ? "your latest notes" : "a draft that you have not posted";
      return `${saved.value?.file} was saved without ${what}. ${unsent ? "Save" : "Post it and save"} again.`;
    });
  });
  const offered = app.synced<number>("notes_offered").value;
  const answer = (accept: boolean) => () =>
    app.source.peek().request({ type: "notes_offer", accept }).catch(app.report);
  const dismiss = () => {
    lacking.value = "";
  };
  return (
    <>
      {link.failure.value && (
        <div class="notes-status" role="alert">
          Your latest notes are only on this screen. {link.failure.value}
        </div>
      )}
      {lacking.value && (
        <div class="notes-status" role="alert">
          {lacking.value} <Link name="Dismiss" act={dismiss} />
        </div>
      )}
      {!!offered && (
        <div class="notes-status" role="status">
          An earlier trace of this model has {counted(offered, "note")}.
          <Link name="Carry them over" act={answer(true)} />
          <Link name="Start without them" act={answer(false)} />
        </div>
      )}
    </>
  );
}

/** Running a cell again ends its explorer, so drafts wait for the next one of the same model. */
export function handOverDrafts(store: Store): void {
  // Each widget loads this script anew, and they share nothing but the page.
  const page = globalThis as { torchlensDrafts?: Map<unknown, Typing> };
  page.torchlensDrafts ??= new Map();
  const left = page.torchlensDrafts;
  const model = store.app.synced<{ name: string }>("opening").peek()?.name;
  const typing = left.get(model);
  if (typing) {
    store.typing = typing;
    store.open(typing.drafts["threads/text"] ? "threads" : "views");
  }
  left.delete(model);
  store.app.signal.addEventListener("abort", () => {
    // The target's label may name another op in the next trace.
    if (store.hasDrafts.peek()) left.set(model, { ...store.typing, target: undefined });
  });
}
