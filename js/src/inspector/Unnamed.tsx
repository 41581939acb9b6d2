/** Says why the expressions cannot be run as they are, and offers a variable that makes them run. */

import { useSignal } from "@preact/signals";
import { reason } from "../app/format";
import type { App } from "../app/state";

export function Unnamed({ app, noun }: { app: App; noun: string }) {
  const refusal = useSignal("");
  if (!app.live || app.synced("root").value || app.synced("freed").value) return null;
  const bind = () =>
    app.source
      .peek()
      .request({ type: "variable_bind" })
      .catch((error) => {
        refusal.value = reason(error);
      });
  return (
    <p class="unnamed muted">
      No variable is known to hold this {noun}.{" "}
      {refusal.value || (
        <button type="button" class="link" onClick={bind}>
          Put it in a variable
        </button>
      )}
    </p>
  );
}
