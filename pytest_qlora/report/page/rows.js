// Rows are drawn a page at a time. They are a model's output, so they are only ever inserted as text, never as HTML.
"use strict";
const byId = (id) => document.getElementById(id);
const rows = JSON.parse(byId("data").textContent).map(([cohort, line, prompt, reference, seen, wrong, other, ...answers]) => {
  const [base, adapter] = answers.map(([score, text, cut, thought, open]) => ({ score: Number(score), text, cut, thought, open }));
  const delta = adapter.score - base.score;
  const words = [prompt, reference, base.text, adapter.text].join("\n").toLowerCase();
  // A score that is not finite counts as the worst loss.
  return { cohort, line, prompt, reference, seen, wrong, other, base, adapter, words, delta: Number.isFinite(delta) ? delta : -1e300 };
});
// Errors keep the order that html.py gave them. Every other list starts with the largest loss.
const byLoss = rows.toSorted((a, b) => (a.delta >= 0) - (b.delta >= 0) || Math.abs(b.delta) - Math.abs(a.delta));

const kinds = {
  errors: (row) => row.wrong,
  scores: (row) => row.delta !== 0,
  losses: (row) => row.delta < 0,
  gains: (row) => row.delta > 0,
  texts: (row) => row.adapter.text !== null && row.base.text !== row.adapter.text,
  all: () => true,
};
let matching = [];

function add(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function draw(row) {
  const box = add(byId("rows"), "div", "row");
  const asked = add(box, "div", "asked");
  add(asked, "small", "", `${row.cohort}, line ${row.line}${row.seen ? ", a training row that is not counted" : ""}`);
  add(asked, "div", "text", row.prompt);
  if (row.reference) add(asked, "div", "text quiet", `Reference: ${row.reference}`);
  for (const who of ["base", "adapter"]) {
    const { score, text, cut, thought, open } = row[who];
    const side = add(box, "div", "side");
    const head = add(side, "small", "", `${who === "base" ? row.other : who} `);
    const tone = who === "base" ? "" : row.wrong || row.delta < 0 ? "violated" : row.delta > 0 ? "held" : "";
    add(head, "b", tone, Number.isInteger(score) ? score : score.toFixed(3));
    if (cut) head.append(", truncated");
    if (open) head.append(", the thought is not closed");
    if (thought) {
      const fold = add(side, "details", "");
      add(fold, "summary", "quiet", "Reasoning");
      add(fold, "div", "text quiet", thought);
    }
    add(side, "div", text === null ? "text quiet" : "text", text ?? "Scored without generating an answer.");
  }
}

function more(most) {
  const shown = byId("rows").childElementCount;
  matching.slice(shown, shown + most).forEach(draw);
  const now = byId("rows").childElementCount;
  byId("count").textContent = `${now.toLocaleString("en")} of ${matching.length.toLocaleString("en")} shown`;
  byId("more").hidden = now === matching.length;
}

function filter() {
  const [cohort, kind, search] = [byId("cohort").value, kinds[byId("kind").value], byId("search").value.toLowerCase()];
  matching = (kind === kinds.errors ? rows : byLoss).filter((row) => (!cohort || row.cohort === cohort) && kind(row) && row.words.includes(search));
  byId("rows").replaceChildren();
  more(5);
}

if (rows.length) {
  for (const name of [...new Set(rows.map((row) => row.cohort))].sort()) byId("cohort").add(new Option(name, name));
  for (const id of ["cohort", "kind", "search"]) byId(id).addEventListener("input", filter);
  byId("kind").value = ["errors", "scores", "all"].find((kind) => rows.some(kinds[kind]));
  byId("more").addEventListener("click", () => more(50));
  filter();
}
