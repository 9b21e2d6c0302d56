const run = new URLSearchParams(location.search).get("run");

/** Call the JSON API about this page's run. A refusal becomes an Error with the server's reason. */
export async function call(name, parameters = {}, body = undefined) {
  const query = new URLSearchParams(run === null ? parameters : { ...parameters, run });
  const isJson = body !== undefined && !(body instanceof Blob);
  const response = await fetch(`/api/${name}?${query}`, {
    method: body === undefined ? "GET" : "POST",
    headers: isJson ? { "Content-Type": "application/json" } : {},
    body: isJson ? JSON.stringify(body) : body,
  }).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (!response.ok) throw new Error(await reason(response));
  return response.json();
}

export async function reason(response) {
  const answer = await response.json().catch(() => ({}));
  return answer.detail ?? `The server failed (${response.status}). Its terminal says why.`;
}
