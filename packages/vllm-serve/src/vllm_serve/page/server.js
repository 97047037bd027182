// Calls to the server, the key, and the header that shows their state.
"use strict";

const $ = (id) => document.getElementById(id);

/** An element. Strings among its children are text, never markup. */
function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

const ROOT = location.pathname.replace(/\/?$/, "/"); // Under a proxy's prefix, if there is one.
const KEY_NAME = `vllm-key:${ROOT}`;

const NO_ANSWER = "The server doesn't answer";
let contextLength; // Known once connected.

/** For a call that a server in good health answers at once. */
const promptly = () => ({ signal: AbortSignal.timeout(5000) });

async function call(path, options = {}) {
  const key = sessionStorage.getItem(KEY_NAME);
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, and fetch refuses any character that isn't one.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(location.origin + ROOT + path, { ...options, headers }).catch(lostServer);
  if (response.ok) return response;
  if (response.status === 401) {
    const odd = key?.match(/[^ -~]/u);
    const problem = key ? `The API key is wrong${odd ? `. Is its ${odd[0]} meant to be there?` : ""}` : "An API key is needed";
    $("login").hidden = false;
    showStatus(problem);
    throw new Error(problem);
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}`);
}

function lostServer(error) {
  throw error.name === "AbortError" ? error : new Error(NO_ANSWER);
}

/** The chunks of a stream. */
async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read().catch(lostServer)).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the reply's end");
}

function showStatus(text, ready = false) {
  if ($("status").textContent !== text) $("status").textContent = text; // Or it is read aloud again.
  $("status").classList.toggle("ready", ready);
}

async function connect() {
  try {
    const { data: models } = await (await call("v1/models", promptly())).json();
    const chosen = $("model").value || saved.model;
    $("model").replaceChildren(...models.map(({ id }) => new Option(id, id, false, id === chosen)));
    contextLength = models[0].max_model_len;
    $("context").textContent = `${contextLength.toLocaleString("en")} tokens of context`;
    $("model").hidden = false;
    if ($("login").contains(document.activeElement)) $("prompt").focus();
    $("login").hidden = true;
    showStatus("Ready", true);
  } catch (error) {
    showStatus(error.message);
  }
}

$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(KEY_NAME, $("key").value.trim());
  $("key").value = "";
  connect();
});
