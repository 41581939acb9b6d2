/** Notes as a feature of the explorer. They are its synced state "notes", in a kernel or a file. */

import { computed, signal } from "@preact/signals";
import type { Feature } from "../app/feature";
import type { Node, Place } from "../generated/graph/schema";
import { isLost } from "./model";
import css from "./notes.css";
import { Undo } from "./parts";
import { handOverDrafts, Status } from "./Status";
import { type Section, type Store, storeOf } from "./store";
import { Discuss, Threads, ThreadsHere } from "./Threads";
import { Player, Views } from "./Views";

const SECTIONS: [Section, string][] = [
  ["views", "Views"],
  ["steps", "Walkthrough"],
  ["threads", "Discussions"],
];

export const feature: Feature = (app) => {
  // A comparison shows two graphs, and a note belongs to one.
  if (!app.synced("notes").peek() || app.synced("comparison").peek()) return;
  const store = storeOf(app);
  if (app.live) handOverDrafts(store);
  const { views, opening } = store.notes.peek();
  const first = views.find(({ id }) => id === opening);
  // A widget that Python opened on an op stays there.
  if (first && !app.synced("selected").peek()) {
    store.show(first).catch(app.report);
    store.open("views");
  }
  return {
    css,
    panels: [{ name: "Notes", View: () => <Panel store={store} /> }],
    Toolbar: () => <Start store={store} />,
    Banner: () => (
      <>
        <Status store={store} />
        <Player store={store} />
      </>
    ),
    Lead: () => <ThreadsHere store={store} />,
    Section: () => (
      <p>
        <Discuss store={store} />
      </p>
    ),
    badge: badges(store),
  };
};

function Panel({ store }: { store: Store }) {
  const [notes, section] = [store.notes.value, store.section.value];
  return (
    <div class="notes">
      <div class="notes-sections">
        {SECTIONS.map(([name, title]) => (
          <button
            type="button"
            key={name}
            aria-pressed={name === section}
            onClick={() => store.open(name)}
          >
            {title} {notes[name].length || ""}
          </button>
        ))}
      </div>
      {store.app.options.kernel?.status.value === "gone" && (
        <p class="error">The kernel is gone, so edits no longer reach Python.</p>
      )}
      <Undo store={store} />
      {section === "threads" ? <Threads store={store} /> : <Views store={store} list={section} />}
    </div>
  );
}

function Start({ store }: { store: Store }) {
  const { steps } = store.notes.value;
  if (!steps.length || steps.some(({ id }) => id === store.playing.value)) return null;
  return (
    <button type="button" onClick={() => store.play(steps[0])}>
      Start walkthrough
    </button>
  );
}

/** Counts the open discussions on a node and, while it is closed, inside it. */
function badges({ app, notes }: Store): (node: Node) => string | undefined {
  const keys = computed(() =>
    notes.value.threads
      .filter(({ resolved, anchor }) => !resolved && !isLost(anchor))
      .map(({ anchor }) => anchor.key),
  );
  const asked = new Map<string, Promise<Place | null | undefined>>();
  const places = signal<Place[]>([]);
  app.effect(() => {
    const wanted = keys.value;
    for (const key of wanted) if (!asked.has(key)) asked.set(key, app.find(key).catch(app.report));
    Promise.all(wanted.map((key) => asked.get(key))).then((found) => {
      if (wanted === keys.peek()) places.value = found.filter((place) => !!place);
    });
  });
  return ({ key, scope = "", start, stop }) => {
    const closed = !app.open.value.has(scope);
    // A module around this very node has its own badge, on the open box.
    const boxed = (place: Place) => place.kind === "call" && app.open.value.has(`${place.index}`);
    const inside = (place: Place) => start <= place.start && place.stop <= stop && !boxed(place);
    const { length } = places.value.filter((it) => it.key === key || (closed && inside(it)));
    return length ? `✎ ${length}` : undefined;
  };
}
