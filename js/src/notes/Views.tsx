/** Saved views and the walkthrough, which is a second list of views that is played in order. */

import type { View } from "../generated/records/notes";
import { anchorsOf, changed, labelOf, moved, newId } from "./model";
import { Attach, Carried, Field, Form, Link } from "./parts";
import type { Store } from "./store";

interface Props {
  store: Store;
  list: "views" | "steps";
}

const WORDS = {
  views: {
    noun: "View",
    action: "Save this view",
    hint: "A view keeps the selection, the open modules and the camera.",
  },
  steps: {
    noun: "Step",
    action: "Add this view as a step",
    hint: "A walkthrough leads a reader through the graph, one view at a time.",
  },
};

export function Views({ store, list }: Props) {
  const items = store.notes.value[list];
  const { noun, action, hint } = WORDS[list];
  async function add() {
    const look = await store.look();
    const { [`${list}/title`]: title = "", [`${list}/note`]: note = "" } = store.drafts.value;
    const now = store.notes.value[list];
    const view = { id: newId(), title: title.trim() || `${noun} ${now.length + 1}`, note, ...look };
    store.edit({ [list]: [...now, view] }, list);
  }
  return (
    <>
      {!items.length && <p class="muted">{hint}</p>}
      {items.map((view, index) => (
        <Item key={view.id} {...{ store, list, view, index }} />
      ))}
      <Form store={store} name={list} action={action} submit={add}>
        <Field store={store} name={`${list}/title`} label="Title" />
        <Field store={store} name={`${list}/note`} label="Note" lines={2} />
      </Form>
    </>
  );
}

function Item({ store, list, view, index }: Props & { view: View; index: number }) {
  const { [list]: items, opening } = store.notes.value;
  const { id } = view;
  const update = (change: Partial<View>, form?: string) =>
    store.edit({ [list]: changed(store.notes.value[list], id, change) }, form);
  const setEditing = (value: string) => {
    store.editing.value = value;
  };
  function rename() {
    const { [`${id}/title`]: title = "", [`${id}/note`]: note = view.note } = store.drafts.value;
    if (update({ title: title.trim() || view.title, note }, id)) setEditing("");
  }
  function addStep() {
    const steps = [...store.notes.value.steps, { ...view, id: newId() }];
    if (store.edit({ steps })) store.app.message.value = `“${view.title}” is step ${steps.length}.`;
  }
  const move = (by: -1 | 1) => () => store.edit({ [list]: moved(items, index, by) });
  const show = () =>
    list === "steps" ? store.play(view) : store.show(view).catch(store.app.report);

  if (store.editing.value === id) {
    return (
      <article class="notes-item">
        <Form store={store} name={id} action="Save" submit={rename} cancel={() => setEditing("")}>
          <Field store={store} name={`${id}/title`} label="Title" initial={view.title} />
          <Field store={store} name={`${id}/note`} label="Note" initial={view.note} lines={3} />
        </Form>
      </article>
    );
  }
  return (
    <article class="notes-item" aria-current={store.shown.value === id}>
      <div class="notes-head">
        <button type="button" class="link notes-title" onClick={show}>
          {list === "steps" ? `${index + 1}. ${view.title}` : view.title}
        </button>
        <Link name="Move up" icon="↑" act={move(-1)} disabled={index === 0} />
        <Link name="Move down" icon="↓" act={move(1)} disabled={index === items.length - 1} />
      </div>
      {view.selection && <code class="muted">{labelOf(view.selection)}</code>}
      {view.note && <p class="notes-text">{view.note}</p>}
      <Carried anchors={anchorsOf(view)} />
      <div class="notes-row">
        <Link name="Edit" act={() => setEditing(id)} />
        <Link name="Update to this view" act={() => store.look().then(update, store.app.report)} />
        {view.selection && (
          <Attach
            store={store}
            anchor={view.selection}
            attach={(selection) => update({ selection })}
          />
        )}
        {list === "views" && <Link name="Add to walkthrough" single act={addStep} />}
        <Link name="Delete" single act={() => store.remove(list, id)} />
        {list === "views" && (
          <label>
            <input
              type="checkbox"
              checked={opening === id}
              onChange={() => store.edit({ opening: opening === id ? null : id })}
            />
            Open on this
          </label>
        )}
      </div>
    </article>
  );
}

/** The strip above the graph while a walkthrough is played. */
export function Player({ store }: { store: Store }) {
  const { steps } = store.notes.value;
  const index = steps.findIndex(({ id }) => id === store.playing.value);
  const step = steps[index];
  if (!step) return null;
  const go = (name: string, to: View | undefined, always = false) => (
    <button type="button" disabled={!to && !always} onClick={() => store.play(to)}>
      {name}
    </button>
  );
  return (
    <section class="notes-player" aria-label="Walkthrough">
      <div class="notes-head">
        <h2>
          <span class="muted">{`Step ${index + 1} of ${steps.length}`}</span> {step.title}
        </h2>
        {go("Previous", steps[index - 1])}
        {go("Next", steps[index + 1])}
        {go("Back to the step's view", step)}
        {go("Exit", undefined, true)}
      </div>
      <div class="notes-script" aria-live="polite">
        {step.note && <p class="notes-text">{step.note}</p>}
        <Carried anchors={anchorsOf(step)} />
      </div>
    </section>
  );
}
