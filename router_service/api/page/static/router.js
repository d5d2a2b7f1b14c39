// Calls the router, asks for its API key when it wants one, and says in plain words what went wrong.

import { byId } from "./dom.js";

const login = byId("login");
let key = "";

// Its message is meant for the user.
export class Problem extends Error {
  constructor(message, needsKey = false) {
    super(message);
    this.needsKey = needsKey;
  }
}

export const nextKey = () => new Promise((resolve) => login.addEventListener("submit", resolve, { once: true }));

login.addEventListener("submit", (event) => {
  event.preventDefault();
  // A header holds bytes.
  key = String.fromCharCode(...new TextEncoder().encode(event.target.elements.key.value.trim()));
});

// Returns the response only if it is the router's own, and of that type. A proxy may answer in its place.
export async function call(path, type, { signal, body }) {
  // X-Requested-With keeps the browser's password box away. The key leaves Authorization to a proxy.
  const headers = { "X-Requested-With": "kvrelay", "Content-Type": "application/json", "X-Api-Key": key };
  // fetch refuses the page's own address as a base if that has a user and a password.
  const url = new URL(path, location.origin + location.pathname);
  const response = await fetch(url, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal });
  if (!response.ok || !response.headers.get("Content-Type")?.startsWith(type)) throw await problemWith(response);
  if (!login.hidden) login.hidden = true;
  return response;
}

async function problemWith(response) {
  const { error } = (await response.json().catch(() => null)) ?? {};
  if (error?.code === "invalid_api_key") {
    if (login.hidden) login.hidden = false;
    return new Problem(key ? "The router has refused that API key." : "The router needs its API key.", true);
  }
  if (error?.code === "rate_limit_exceeded") {
    const wait = response.headers.get("Retry-After");
    return new Problem(`The router has too many requests. Try again ${wait ? `in ${wait} s` : "soon"}.`);
  }
  if (typeof error?.message === "string") return new Problem(error.message);
  const isGone = [502, 503, 504].includes(response.status);
  const advice = isGone ? "The router may be down." : "Reload the page, in case it wants you to sign in.";
  return new Problem(`A proxy answered in the router's place (HTTP ${response.status}). ${advice}`);
}

export function explain(error) {
  if (error instanceof Problem) return error.message;
  if (error.name === "TimeoutError") return "The router does not answer in time.";
  return "The router can't be reached. It may have stopped, or the network may be down.";
}
