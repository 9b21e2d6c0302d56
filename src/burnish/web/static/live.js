// Keeps #live up to date. The server draws it, with the templates of the report.
import { reason } from "./api.js";

const live = document.getElementById("live");
const offline = document.getElementById("offline");
let shown = null;

async function refresh() {
  const response = await fetch(live.dataset.source).catch(() => {
    throw new Error("The server does not answer. This page carries on when it does.");
  });
  if (!response.ok) throw new Error(await reason(response));
  if (response.headers.get("X-Has-Release") === "true" && !document.getElementById("playground")) location.reload();
  const html = await response.text();
  if (html === shown) return;
  const open = [...live.querySelectorAll("details")].map((details) => details.open);
  live.innerHTML = shown = html;
  live.querySelectorAll("details").forEach((details, position) => (details.open = open[position]));
}

async function poll() {
  const started = performance.now();
  try {
    if (!document.hidden) await refresh();
    offline.hidden = true;
  } catch (error) {
    offline.textContent = error.message;
    offline.hidden = false;
  }
  // A long log takes a while to draw, and that time is taken from the training.
  setTimeout(poll, Math.min(60_000, Math.max(1500, 20 * (performance.now() - started))));
}

poll();
