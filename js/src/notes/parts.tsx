/** What views and discussions share: forms whose text is never lost, and the marks on anchors. */

import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import type { Anchor } from "../generated/records/notes";
import { isLost, labelOf } from "./model";
import type { Store } from "./store";

const UNLISTED = "The order of its parts changed, or a detail that was not kept.";

interface FieldProps {
  store: Store;
  /** "form/field", under which its draft is kept. */
  name: string;
  label: string;
  initial?: string;
  lines?: number;
}

export function Field({ store, name, label, initial = "", lines }: FieldProps) {
  const box = useRef<HTMLTextAreaElement>(null);
  const wanted = store.focus.value === name;
  useLayoutEffect(() => {
    if (!wanted) return;
    box.current?.focus();
    store.focus.value = "";
  }, [wanted]);
  const props = {
    "aria-label": label,
    placeholder: label,
    value: store.drafts.value[name] ?? initial,
    onInput({ currentTarget }: { currentTarget: { value: string } }) {
      store.drafts.value = { ...store.drafts.value, [name]: currentTarget.value };
    },
  };
  return lines ? <textarea ref={box} rows={lines} {...props} /> : <input {...props} />;
}

interface FormProps {
  store: Store;
  name: string;
  action: string;
  ready?: boolean;
  submit(): unknown;
  cancel?(): void;
  children: ComponentChildren;
}

export function Form({ store, name, action, ready = true, submit, cancel, children }: FormProps) {
  const refusal = store.refusal.value;
  const send = async (event: Event) => {
    event.preventDefault();
    if (ready) await Promise.resolve(submit()).catch(store.app.report);
  };
  const discard = () => {
    store.discard(name);
    cancel?.();
  };
  return (
    <form
      class="notes-form"
      onSubmit={send}
      onKeyDown={(event) =>
        event.key === "Enter" && (event.ctrlKey || event.metaKey) && send(event)
      }
    >
      {children}
      {refusal?.form === name && (
        <div class="error" role="alert">
          {refusal.cause}
        </div>
      )}
      <div class="notes-row">
        <button type="submit" disabled={!ready}>
          {action}
        </button>
        {cancel && <Link name="Cancel" act={discard} />}
      </div>
    </form>
  );
}

interface LinkProps {
  name: string;
  act(): unknown;
  disabled?: boolean;
  icon?: string;
  /** Ignores the second click of a double click, by which time another note lies under it. */
  single?: boolean;
}

export function Link({ name, act, disabled, icon, single }: LinkProps) {
  const click = ({ detail }: MouseEvent) => (single && detail > 1) || act();
  return (
    <button type="button" class="link" aria-label={name} disabled={disabled} onClick={click}>
      {icon ?? name}
    </button>
  );
}

/** The way back from the last deletion. */
export function Undo({ store }: { store: Store }) {
  const deletions = store.deletions.value;
  const note = deletions.at(-1)?.note;
  if (!note) return null;
  const what = "title" in note ? `“${note.title}”` : `a discussion on ${labelOf(note.anchor)}`;
  return (
    <p role="status" class="notes-text">
      Deleted {what}
      {deletions.length > 1 && ` and ${deletions.length - 1} more`}.{" "}
      <Link name="Undo" single act={() => store.undo()} />
    </p>
  );
}

/** How anchors fared when they were carried over, and what changed. The originals unfold. */
export function Carried({ anchors }: { anchors: Anchor[] }) {
  const carried = anchors.filter(({ status }) => status);
  if (!carried.length) return null;
  const troubled = carried.filter(({ status }) => status !== "unchanged");
  const listed = troubled.length ? troubled : carried;
  // A view has many anchors, and the first is what it is about.
  const changed = listed.find(({ status }) => status === "context changed");
  return (
    <>
      <details class="notes-carried">
        <summary>
          {[...new Set(listed.map(({ status }) => status))].map((status) => (
            <span key={status} class="notes-tag" data-status={status}>
              {status}
            </span>
          ))}
        </summary>
        {listed.map((anchor) => (
          <div key={labelOf(anchor)}>
            Written about <code>{anchor.original?.label ?? labelOf(anchor)}</code> ({anchor.status})
            <pre>{anchor.original?.context.join("\n")}</pre>
            {!!anchor.original?.changes?.length && (
              <>
                Changed since:<pre>{anchor.original.changes.join("\n")}</pre>
              </>
            )}
          </div>
        ))}
      </details>
      {changed && <Changed anchor={changed} named={changed !== anchors[0]} />}
    </>
  );
}

/** The first line that went and the first that came. */
function Changed({ anchor, named }: { anchor: Anchor; named: boolean }) {
  const all = anchor.original?.changes ?? [];
  const first = ["was", "now"].flatMap((word) => all.find((line) => line.startsWith(word)) ?? []);
  return (
    <ul class="notes-changes" aria-label="What changed">
      {named && <li>In {labelOf(anchor)}:</li>}
      {(first.length ? first : [UNLISTED]).map((line) => (
        <li key={line}>{line}</li>
      ))}
      {all.length > first.length && first.length > 0 && <li>Unfold the mark for more.</li>}
    </ul>
  );
}

/** Puts a note that has lost its target on what is selected. */
export function Attach(props: { store: Store; anchor: Anchor; attach(anchor: Anchor): unknown }) {
  const { store, anchor, attach } = props;
  const { selection, edge, report } = store.app;
  const place = selection.value;
  if (!isLost(anchor)) return null;
  if (!place?.key || place.kind === "group") {
    return <span class="muted">Select a node to attach this to it.</span>;
  }
  const act = () => store.selected().then((chosen) => chosen && attach(chosen), report);
  return <Link name={`Attach to ${edge.value ? "this edge" : place.key}`} act={act} />;
}
