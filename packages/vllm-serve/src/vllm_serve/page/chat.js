// The conversation. What is on screen is what the next request has as its history.
"use strict";

// Each mode has its own.
const conversations = Object.fromEntries(
  ["chat", "completion"].map((mode) => [mode, (saved[mode] ?? []).map((record) => new Exchange(record))]),
);
const conversation = () => conversations[$("mode").value];
let running = null; // The open request's AbortController and Exchange.

/** The path and body that ask for a reply to `asked`, a message and its images, after the exchanges `earlier`. */
function requestFor(asked, earlier) {
  const body = { model: $("model").value, stream: true, stream_options: { include_usage: true }, ...sampling() };
  body.return_tokens_as_token_ids = false;
  const count = $("scored").checked ? ALTERNATIVES : null;
  if ($("mode").value === "completion") return ["v1/completions", { ...body, prompt: asked.message, logprobs: count }];
  const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
  const turns = earlier.flatMap(({ record }) => [
    { role: "user", content: contentOf(record) },
    { role: "assistant", content: record.text },
  ]);
  const messages = [...system, ...turns, { role: "user", content: contentOf(asked) }];
  return ["v1/chat/completions", { ...body, messages, logprobs: count !== null, top_logprobs: count }];
}

function setRunning(request) {
  if ([$("send"), $("stop")].includes(document.activeElement)) $("prompt").focus(); // One is to be hidden.
  running = request;
  $("send").hidden = $("mode").disabled = Boolean(running);
  $("stop").hidden = !running;
  $("log").ariaBusy = Boolean(running);
}

async function send(asked) {
  const [earlier, exchange, controller] = [conversation(), new Exchange(asked), new AbortController()];
  $("log").querySelector(".unsent")?.remove();
  show(...exchange.nodes);
  setRunning({ controller, exchange });
  let failure = null;
  try {
    if (contextLength === undefined) await connect();
    const [path, body] = requestFor(asked, earlier);
    const options = { method: "POST", body: JSON.stringify(body), signal: controller.signal };
    for await (const chunk of chunks(await call(path, options))) exchange.add(chunk);
  } catch (error) {
    failure = error;
  }
  setRunning(null);
  if (earlier !== conversation()) return; // A new chat has begun.
  if (failure && !exchange.begun) {
    takeBack(exchange, failure);
  } else {
    exchange.finish(failure);
    earlier.push(exchange);
  }
  save();
}

/** A message that got no reply returns to the box, before whatever has been typed since. */
function takeBack(exchange, error) {
  for (const node of exchange.nodes) node.remove();
  $("prompt").value = withDraft(exchange.record.message);
  setAttached([...exchange.record.images, ...attached]);
  if (error.name !== "AbortError") show(element("article", "assistant unsent", element("p", "error", explain(error))));
}

const withDraft = (message) => [message, $("prompt").value].filter(Boolean).join("\n");

/** The server's own advice on this is for programmers. */
function explain({ message }) {
  if (!message.includes("maximum context length")) return message;
  const context = `the model's context of ${contextLength?.toLocaleString("en")} tokens`;
  const hasHistory = $("mode").value === "chat" && conversation().length > 0;
  return hasHistory ? `This conversation no longer fits ${context}. Start a new chat.` : `This doesn't fit ${context}. Shorten it.`;
}

function save() {
  const state = { fields: fieldValues(), model: $("model").value || saved.model, images: attached };
  for (const mode in conversations) state[mode] = conversations[mode].map(({ record }) => record);
  if (running?.exchange.begun) state[$("mode").value].push(running.exchange.record);
  else if (running) {
    state.fields.prompt = withDraft(running.exchange.record.message);
    state.images = [...running.exchange.record.images, ...attached];
  }
  // If the browser's quota is full, tokens' probabilities and images take nearly all of it.
  for (const dropped of [[], ["tokens"], ["tokens", "images"]]) {
    try {
      return sessionStorage.setItem(STATE_NAME, JSON.stringify(state, (name, value) => (dropped.includes(name) ? [] : value)));
    } catch {
      continue;
    }
  }
}

// The end stays in view as the log or its window changes size, until the reader scrolls up.
let [following, lastTop, lastEnd, lastHeight] = [true, 0, 0, 0];
const resizes = new ResizeObserver(() => {
  noteScroll();
  if (following) $("log").scrollTop = $("log").scrollHeight;
  lastTop = $("log").scrollTop;
});

function noteScroll() {
  const { scrollTop, scrollHeight, clientHeight } = $("log");
  const end = scrollHeight - clientHeight;
  // The log may have grown between a scroll to its end and this event.
  if (end - scrollTop < 4 || (scrollTop > lastTop && lastEnd - scrollTop < 4)) following = true;
  // As the message box changes size, the browser itself may scroll the log up.
  else if (scrollTop < lastTop && clientHeight === lastHeight) following = false;
  [lastTop, lastEnd, lastHeight] = [scrollTop, end, clientHeight];
}

function show(...nodes) {
  $("log").append(...nodes);
  for (const node of nodes) resizes.observe(node);
  $("log").scrollTop = $("log").scrollHeight;
  noteScroll();
}

function showConversation() {
  resizes.disconnect();
  resizes.observe($("log"));
  $("log").replaceChildren();
  show(...conversation().flatMap(({ nodes }) => nodes));
  $("system").disabled = $("attach").hidden = $("attached").hidden = $("mode").value === "completion";
}

$("composer").addEventListener("submit", async (event) => {
  event.preventDefault();
  await reading;
  const [message, images] = [$("prompt").value, $("attach").hidden ? [] : attached];
  if (running || !(message.trim() || images.length) || !$("settings").reportValidity()) return;
  $("prompt").value = "";
  $("prompt").focus();
  setAttached(attached.slice(images.length));
  send({ message, images });
});
$("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
});
// Stop takes Send's place, so it gets the second click of a double one.
$("stop").addEventListener("click", ({ detail }) => detail > 1 || running?.controller.abort());
$("clear").addEventListener("click", () => {
  running?.controller.abort();
  conversations[$("mode").value] = [];
  showConversation();
  $("prompt").focus();
});
$("mode").addEventListener("change", showConversation);
$("log").addEventListener("scroll", noteScroll);
addEventListener("pagehide", save);
document.addEventListener("visibilitychange", save); // A phone may discard a hidden tab with no other event.

showConversation();
