// Sends the request that a form describes, and shows the answer as it came.
async function send(form) {
  const query = new URLSearchParams();
  let path = form.dataset.path;
  for (const [name, value] of new FormData(form)) {
    if (path.includes(`{${name}}`)) path = path.replace(`{${name}}`, encodeURIComponent(value));
    else if (value) query.append(name, value);
  }
  const field = form.querySelector(".body");
  const body = field && (field.files?.[0] ?? new Blob([field.value], { type: "application/json" }));
  const method = form.dataset.method.toUpperCase();
  const address = query.size ? `${path}?${query}` : path;
  const response = await fetch(address, { method, body });
  const type = response.headers.get("Content-Type");
  const answer = type === "application/json" ? JSON.stringify(await response.json(), null, 2) : type;
  return `${method} ${address}\n${response.status}\n${answer}`;
}

for (const form of document.forms) {
  form.onsubmit = async (event) => {
    event.preventDefault();
    const shown = form.querySelector("pre");
    shown.textContent = await send(form).catch(() => "The server does not answer.");
    shown.hidden = false;
  };
}
