// Calls to the studio's HTTP API. A refusal becomes an Error with the server's own words.

export const OFFLINE = "The studio does not answer. Its jobs go on when it is started again.";

export async function call(method, path, body) {
  const isJson = body && !(body instanceof FormData);
  const headers = isJson ? { "Content-Type": "application/json" } : {};
  const response = await fetch(`api/${path}`, { method, headers, body: isJson ? JSON.stringify(body) : body }).catch(() => {
    throw new Error(OFFLINE);
  });
  if (!response.ok) {
    const cause = await response.json().then((answer) => answer.detail, () => response.statusText);
    throw Object.assign(new Error(cause), { status: response.status });
  }
  if (response.status === 204) return null;
  return response.headers.get("Content-Type") === "application/json" ? response.json() : response.blob();
}

export const get = (path) => call("GET", path);
export const post = (path, body) => call("POST", path, body);
export const songPath = (id) => `songs/${id.split("/").map(encodeURIComponent).join("/")}`;

export function upload(path, file, fields = {}) {
  const form = new FormData();
  for (const [name, value] of Object.entries({ file, ...fields })) form.append(name, value);
  return post(path, form);
}
