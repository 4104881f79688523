"use strict";
const sheet = document.body.dataset.sheet;
const required = document.body.dataset.columns.split(",");
const columns = [...required, "note"];
const forms = [...document.forms];

const valuesOf = (form) => columns.map((name) => form.elements[name].value);
const isDone = (form) => required.every((name) => form.elements[name].value);
const quoted = (text) => `"${(/^\s*[=+\-@]/.test(text.normalize("NFKC")) ? "'" : "") + text.replaceAll('"', '""')}"`;

function showProgress() {
  forms.forEach((form) => form.classList.toggle("done", isDone(form)));
  document.getElementById("progress").textContent = `${forms.filter(isDone).length} of ${forms.length} done`;
}

// A browser may deny storage to a local file. The page then works, but warns before it is closed.
let unsaved = false;
try {
  JSON.parse(localStorage.getItem(sheet) ?? "[]").forEach((values, item) =>
    columns.forEach((name, at) => (forms[item].elements[name].value = values[at])),
  );
} catch {}
showProgress();

document.addEventListener("input", () => {
  showProgress();
  try {
    localStorage.setItem(sheet, JSON.stringify(forms.map(valuesOf)));
  } catch {
    unsaved = true;
  }
});
document.addEventListener("submit", (event) => event.preventDefault());
window.addEventListener("beforeunload", (event) => unsaved && event.preventDefault());

document.getElementById("next").addEventListener("click", () => {
  const form = forms.find((form) => !isDone(form));
  form?.scrollIntoView();
  form?.querySelector("input").focus({ preventScroll: true });
});

document.getElementById("save").addEventListener("click", () => {
  const left = forms.filter((form) => !isDone(form)).length;
  if (left && !confirm(`${left} of ${forms.length} items are unfinished and will be left out. Save anyway?`)) return;
  const rows = forms.filter(isDone).map((form) => [sheet, form.dataset.item, ...valuesOf(form)]);
  const text = [["sheet", "item", ...columns], ...rows].map((row) => row.map(quoted).join(",") + "\r\n").join("");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufeff" + text], { type: "text/csv" }));
  link.download = "verdicts.csv";
  link.click();
  unsaved = false;
});
