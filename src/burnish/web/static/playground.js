// Whatever comes from the data or the model reaches the page as textContent, never as HTML.
import { call } from "./api.js";

const TOP = 24;
const part = (id) => document.getElementById(id);
let abilities = [];
let image = null;
let busy = false;
let waiting = null;

const can = (ability) => abilities.includes(ability);
const labelled = ({ text, score }) => `${text || "No label"} ${Math.round(100 * score)}%`;

function say(text, isError = false) {
  part("status").textContent = text;
  part("status").className = isError ? "worse" : "quiet";
}

function write(id, text) {
  part(id).textContent = text ?? "";
  part(id).hidden = text === null;
}

/** One job runs at a time, and only the latest waits, so that fast typing neither piles up nor overtakes itself. */
async function submit(job) {
  waiting = job;
  if (busy) return;
  busy = true;
  while (waiting) {
    const next = waiting;
    waiting = null;
    const slow = setTimeout(say, 700, "Working… The first answer also waits for the model and its index.");
    try {
      say(await next());
    } catch (error) {
      say(error.message, true);
    }
    clearTimeout(slow);
  }
  busy = false;
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function showImages(hits) {
  const cards = hits.map((hit) => {
    const name = hit.path.split(/[\\/]/).pop();
    return element(
      "button",
      { className: "found", title: [hit.path, hit.text].filter(Boolean).join("\n"), onclick: () => pick(hit.url) },
      element("img", { src: hit.url, alt: name }),
      element("span", {}, element("b", {}, hit.score?.toFixed(2) ?? ""), " ", element("bdi", {}, hit.text ?? name)),
    );
  });
  part("hits").replaceChildren(...cards);
}

function showSegmented({ overlay, regions }) {
  const pixels = regions.reduce((sum, region) => sum + region.pixels, 0);
  const keys = regions.filter((region) => region.pixels).map((region) => {
    const key = element("bdi", { className: "key" }, `${region.text} ${((100 * region.pixels) / pixels).toFixed(1)}%`);
    key.style.setProperty("--c", region.colour);
    return key;
  });
  part("overlay").src = overlay;
  part("regions").replaceChildren(...keys);
  part("segmented").hidden = part("overlay").hidden = false;
}

function setImage(file) {
  image = file;
  URL.revokeObjectURL(part("chosen").src);
  part("chosen").hidden = true; // until it has loaded: a browser cannot show every format that the server reads
  if (file) part("chosen").src = URL.createObjectURL(file);
  part("segmented").hidden = true;
  write("caption", null);
  write("answer", null);
}

async function sample() {
  showImages(await call("images", { top: TOP }));
  return "Some of the data's images";
}

async function search() {
  const query = part("query").value.trim();
  setImage(null);
  if (!query) return sample();
  showImages(await call("search", { query, top: TOP }));
  return `Nearest to “${query}”`;
}

async function look(file) {
  setImage(file);
  part("query").value = "";
  if (can("classify")) write("caption", (await call("classify", {}, file)).map(labelled).join(" · "));
  if (can("segment")) showSegmented(await call("segment", {}, file));
  if (can("caption")) write("caption", (await call("caption", {}, file)).text);
  if (can("ask") && part("question").value.trim()) await ask();
  if (!can("neighbours")) return "";
  showImages(await call("neighbours", { top: TOP }, file));
  return "Nearest to this image";
}

async function ask() {
  if (!image) throw new Error("Choose an image first.");
  const answer = await call("ask", { question: part("question").value }, image);
  write("answer", answer.text);
  return `Among the answers that it knows, the model gives this one ${Math.round(100 * answer.score)}%.`;
}

async function generate() {
  const { text } = await call("generate", {}, { text: part("input").value });
  write("answer", text);
  return text ? "" : "The model wrote nothing.";
}

function pick(url) {
  part("playground").scrollIntoView({ behavior: "smooth" });
  submit(async () => look(await (await fetch(url)).blob()));
}

function listenForImages() {
  const take = (event, files) => {
    const file = files[0];
    if (!file) return;
    event.preventDefault();
    submit(() => look(file));
  };
  part("chosen").onload = () => (part("chosen").hidden = false);
  part("file").onchange = (event) => {
    take(event, event.target.files);
    event.target.value = ""; // so that the same file can be chosen again
  };
  document.onpaste = (event) => take(event, event.clipboardData.files);
  document.ondragover = (event) => event.preventDefault();
  document.ondrop = (event) => take(event, event.dataTransfer.files);
}

for (const [id, job] of Object.entries({ search, ask, generate })) {
  part(id).onsubmit = (event) => {
    event.preventDefault();
    submit(job);
  };
}
part("query").oninput = () => submit(search);
part("input").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) part("generate").requestSubmit();
};

submit(async () => {
  ({ abilities } = await call("model"));
  for (const id of ["search", "ask", "generate"]) part(id).hidden = !can(id);
  if (can("generate")) return "Ctrl+Enter also generates.";
  part("by-image").hidden = false;
  listenForImages();
  return sample();
});
