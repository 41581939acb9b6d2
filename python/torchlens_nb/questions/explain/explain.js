// Makes each worked example on the page interactive. The controls are made here, so a page that
// may not run scripts shows none that would do nothing.
for (const example of document.querySelectorAll(".tlx")) {
  const switches = example.querySelector(".tlx-switches[data-idle]");
  if (!switches) continue;
  switches.removeAttribute("data-idle");

  for (const side of example.querySelectorAll(".tlx-side")) {
    const box = Object.assign(document.createElement("input"), { type: "checkbox", checked: true });
    box.addEventListener("change", () => {
      side.hidden = !box.checked;
    });
    switches.appendChild(document.createElement("label")).append(box, side.dataset.side);
  }
  const hint = switches.appendChild(document.createElement("span"));
  hint.textContent = "Click an adjoint to see only what feeds it; click it again to see all.";

  const cards = new Map([...example.querySelectorAll(".tlx-card")].map((c) => [c.dataset.key, c]));
  const focus = (chosen) => {
    const clearing = chosen.ariaPressed === "true";
    const feeding = new Set([chosen.dataset.key]);
    // A set's loop also visits what is added during it.
    for (const key of feeding) {
      for (const need of cards.get(key)?.dataset.needs?.split(" ") ?? []) feeding.add(need);
    }
    for (const [key, card] of cards) {
      card.classList.toggle("tlx-dim", !clearing && !feeding.has(key));
      if (card.role) card.ariaPressed = String(card === chosen && !clearing);
    }
  };
  for (const card of example.querySelectorAll("[data-needs]")) {
    Object.assign(card, { role: "button", tabIndex: 0, ariaPressed: "false" });
    card.dataset.lmSuppressShortcuts = "true";
    card.addEventListener("click", () => focus(card));
    card.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      focus(card);
    });
  }
}
