/** Small pieces that the inspector shares with the features. */

import { useSignal } from "@preact/signals";
import type { ComponentChildren } from "preact";

/** Code with a button that copies it. A click on the code selects it, for where copying is denied. */
export function Copy({ text }: { text: string }) {
  const outcome = useSignal({ text: "", word: "" });
  const copy = async () => {
    try {
      await navigator.clipboard.writeText(text);
      outcome.value = { text, word: "Copied" };
    } catch {
      outcome.value = { text, word: "Select to copy" };
    }
  };
  return (
    <div class="copy">
      <code>{text}</code>
      <button type="button" class="link" onClick={copy}>
        {outcome.value.text === text ? outcome.value.word : "Copy"}
      </button>
    </div>
  );
}

export type Fact = [name: string, value: ComponentChildren];

/** A table of names and values. Rows without a value are left out. */
export function Facts({ rows }: { rows: Fact[] }) {
  return (
    <dl class="facts">
      {rows
        .filter(([, value]) => value || value === 0)
        .flatMap(([name, value], row) => [
          <dt key={`name${row}`}>{name}</dt>,
          <dd key={`value${row}`}>{value}</dd>,
        ])}
    </dl>
  );
}
