/** The search box. Typing reveals the first match, Enter steps on, and Escape clears. */

import { useSignal } from "@preact/signals";
import { useRef } from "preact/hooks";
import type { Matches } from "../generated/graph/schema";
import { reason } from "./format";
import type { App } from "./state";

const TYPING_PAUSE_MS = 250;
const HELP = `Names of ops, modules, module types or parameters, such as h[3].mlp or h.*.mlp,
and terms that must all hold:
func:softmax  module:attn  dtype:float16  shape:1x*x768  is:nonfinite  is:inplace
Enter goes to the next match, Shift+Enter to the one before.`;

export function Search({ app }: { app: App }) {
  const query = useSignal("");
  const status = useSignal("");
  const run = useRef<{
    position?: number;
    timer?: number;
    stale?: AbortController;
    keep?: Set<string>;
  }>({}).current;

  async function go(position: number) {
    clearTimeout(run.timer);
    run.stale?.abort();
    run.stale = new AbortController();
    run.position = position;
    // What one match opened closes again for the next, or stepping would open the whole model.
    run.keep ??= new Set(app.open.peek().keys());
    const { signal } = run.stale;
    try {
      const request = { type: "graph_search", query: query.peek(), position };
      const { total, place } = (await app.source.peek().request<Matches>(request, signal)).result;
      const number = (((position % total) + total) % total) + 1;
      status.value = place ? `${number} of ${total.toLocaleString("en")}` : "No match";
      if (place) await app.select(place, run.keep);
    } catch (error) {
      if (!signal.aborted) status.value = reason(error);
    }
  }

  function type(text: string) {
    query.value = text;
    status.value = "";
    clearTimeout(run.timer);
    run.stale?.abort();
    run.position = undefined;
    if (text.trim()) run.timer = setTimeout(() => go(0), TYPING_PAUSE_MS);
  }

  function onKeyDown({ key, shiftKey }: KeyboardEvent) {
    if (key === "Escape") type("");
    if (key !== "Enter" || !query.peek().trim()) return;
    go(run.position === undefined ? 0 : run.position + (shiftKey ? -1 : 1));
  }

  return (
    <label class="search" title={HELP}>
      <input
        type="search"
        placeholder="Search: attn, func:add, is:nan"
        aria-label="Search"
        spellcheck={false}
        value={query}
        onInput={(event) => type(event.currentTarget.value)}
        onKeyDown={onKeyDown}
        onFocus={() => {
          run.keep = undefined;
        }}
      />
      <output class="muted">{status}</output>
    </label>
  );
}
