// The onclick attribute of a card. The key is selected as well, for pages with no clipboard.
((key) => {
  if (!key) return;
  getSelection().selectAllChildren(key);
  navigator.clipboard
    ?.writeText(key.textContent)
    .then(() => key.animate([{ background: "#2f946899" }, {}], 700));
})(window.event.target.closest("code"));
