/** Discussions: threads of plain-text messages on a node or an edge. */

import type { Message, Thread } from "../generated/records/notes";
import { changed, isLost, labelOf, newId } from "./model";
import { Attach, Carried, Field, Form, Link, Undo } from "./parts";
import type { Store } from "./store";

export function Threads({ store }: { store: Store }) {
  const { threads } = store.notes.value;
  const target = store.target.value;
  const unsent = store.drafts.value["threads/text"];
  const close = () => {
    store.target.value = undefined;
  };
  function post(message: Message) {
    if (!target) return;
    const thread = { id: newId(), anchor: target, resolved: false, messages: [message] };
    if (store.edit({ threads: [...threads, thread] }, "threads")) close();
  }
  return (
    <>
      {target ? (
        <article class="notes-item notes-draft">
          <div>
            New discussion on <code>{labelOf(target)}</code>
          </div>
          <Composer store={store} name="threads" action="Post" post={post} cancel={close} />
        </article>
      ) : (
        <p>
          <Discuss store={store} />
          {unsent && (
            <span class="notes-text muted"> Unsent, and now without a target: {unsent}</span>
          )}
        </p>
      )}
      {threads
        .toSorted((a, b) => Number(a.resolved) - Number(b.resolved))
        .map((thread) => (
          <Item key={thread.id} store={store} thread={thread} />
        ))}
    </>
  );
}

/** In the inspector: the discussions of the selection. */
export function ThreadsHere({ store }: { store: Store }) {
  const key = store.app.selection.value?.key;
  const isHere = ({ anchor }: Thread) =>
    !isLost(anchor) && (anchor.key === key || anchor.source === key);
  const here = store.notes.value.threads.filter(isHere);
  const deleted = store.deletions.value.at(-1)?.note;
  const undoable = deleted && "anchor" in deleted && isHere(deleted);
  if (!here.length && !undoable) return null;
  return (
    <div class="notes-here">
      {undoable && <Undo store={store} />}
      {here.map((thread) => (
        <Item key={thread.id} store={store} thread={thread} />
      ))}
    </div>
  );
}

/** Begins a draft on the selection; a draft that already has text keeps its own target. */
export function Discuss({ store }: { store: Store }) {
  const { selection, edge, report } = store.app;
  const place = selection.value;
  if (!place?.key || place.kind === "group") {
    return <span class="muted">Select an op, a module or an edge to discuss it.</span>;
  }
  async function begin() {
    const anchor = await store.selected().catch(report);
    const begun = store.target.value && store.drafts.value["threads/text"];
    if (anchor && !begun) store.target.value = anchor;
    store.open("threads");
    store.focus.value = "threads/text";
  }
  return (
    <button type="button" class="notes-discuss" onClick={begin}>
      Discuss {edge.value ? "this edge" : place.key}
    </button>
  );
}

function Item({ store, thread }: { store: Store; thread: Thread }) {
  const { threads } = store.notes.value;
  const { id, anchor, resolved, messages } = thread;
  const update = (change: Partial<Thread>, form?: string) =>
    store.edit({ threads: changed(threads, id, change) }, form);
  const reply = (message: Message) => update({ messages: [...messages, message] }, id);
  const beginReply = () => {
    store.drafts.value = { [`${id}/text`]: "", ...store.drafts.value };
    store.focus.value = `${id}/text`;
  };
  return (
    <article class={`notes-item notes-thread ${resolved ? "resolved" : ""}`}>
      <div class="notes-head">
        <code class="notes-title">{labelOf(anchor)}</code>
        {resolved && <span class="notes-tag">resolved</span>}
      </div>
      <Carried anchors={[anchor]} />
      {messages.map(({ author, text, time }, index) => (
        <div key={index} class="notes-message">
          <b>{author || "Anonymous"}</b> <time class="muted">{when(time)}</time>
          <p class="notes-text">{text}</p>
        </div>
      ))}
      <div class="notes-row">
        <Link name="Reply" act={beginReply} />
        <Link name={resolved ? "Reopen" : "Resolve"} act={() => update({ resolved: !resolved })} />
        <Link
          name="Show target"
          disabled={isLost(anchor)}
          act={() => store.reveal(anchor).catch(store.app.report)}
        />
        <Attach store={store} anchor={anchor} attach={(anchor) => update({ anchor })} />
        <Link name="Delete" single act={() => store.remove("threads", id)} />
      </div>
      {`${id}/text` in store.drafts.value && (
        <Composer store={store} name={id} action="Post reply" post={reply} />
      )}
    </article>
  );
}

interface ComposerProps {
  store: Store;
  name: string;
  action: string;
  post(message: Message): void;
  cancel?(): void;
}

function Composer({ store, name, action, post, cancel = () => {} }: ComposerProps) {
  const text = store.drafts.value[`${name}/text`] ?? "";
  const submit = () =>
    post({ author: store.author.value.trim(), text, time: new Date().toISOString() });
  return (
    <Form {...{ store, name, action, submit, cancel }} ready={!!text.trim()}>
      <Field store={store} name={`${name}/text`} label="Message" lines={3} />
      <input
        aria-label="Your name"
        placeholder="Your name (free text, no account)"
        value={store.author.value}
        onInput={({ currentTarget }) => {
          store.author.value = currentTarget.value;
        }}
      />
    </Form>
  );
}

function when(time: string): string {
  const date = new Date(time);
  if (Number.isNaN(date.getTime())) return time;
  return date.toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
}
