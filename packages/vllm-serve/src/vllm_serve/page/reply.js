// A message and its reply.
"use strict";

class Exchange {
  #thoughts = element("div", "");
  #reasoning = element("details", "", element("summary", "", "Reasoning"), this.#thoughts);
  #text = new TextView();
  #tokens = new TokenView();
  #reply = element("article", "assistant waiting", this.#reasoning, this.#text.node, this.#tokens.node);
  #started = performance.now();
  #firstAt = null;
  #usage = null;
  #reason = null;

  /** `record` is all that is saved. It has only `message` and `images`, unless it comes from before a reload. */
  constructor({ message, images = [], text = "", reasoning = "", tokens = [], note, failed }) {
    this.record = { message, images, text: "", reasoning: "", tokens: [], note: "Stopped", failed: false };
    this.nodes = [element("article", "user", ...images.map(thumbnail), new TextView(message).node), this.#reply];
    Object.assign(this.#reasoning, { hidden: true, open: true });
    this.#show(text, reasoning, tokens);
    if (note) this.#end(note, failed);
  }

  /** Whether the model has said anything. */
  get begun() {
    return Boolean(this.record.text || this.record.reasoning);
  }

  add({ choices: [choice], usage }) {
    this.#usage = usage ?? this.#usage;
    if (!choice) return;
    const { content = choice.text, reasoning } = choice.delta ?? {};
    if (content || reasoning) this.#firstAt ??= performance.now();
    const tokens = choice.logprobs ? this.#tokens.read(choice) : [];
    this.#show(content ?? "", reasoning ?? "", tokens);
    this.#reason = choice.finish_reason;
  }

  finish(error) {
    if (error?.name === "AbortError") this.#end("Stopped", false);
    else this.#end(error?.message ?? this.#summary(), Boolean(error));
  }

  #show(text, reasoning, tokens) {
    this.record.text += text;
    this.#text.add(text);
    if (reasoning) {
      this.record.reasoning += reasoning;
      this.#thoughts.append(reasoning);
      this.#reasoning.hidden = false;
    }
    for (const token of tokens) {
      this.record.tokens.push(token);
      this.#tokens.add(token);
      this.#reply.classList.add("has-tokens");
    }
  }

  #end(note, failed) {
    Object.assign(this.record, { note, failed });
    this.#reply.classList.remove("waiting");
    this.#reply.append(element("p", failed ? "error" : "note", note));
  }

  #summary() {
    const count = this.#usage.completion_tokens;
    const facts = [`${count} ${count === 1 ? "token" : "tokens"}`];
    if (this.#firstAt !== null) facts.push(`first after ${Math.round(this.#firstAt - this.#started)} ms`);
    const seconds = (performance.now() - (this.#firstAt ?? this.#started)) / 1000;
    if (count > 1) facts.push(`${((count - 1) / seconds).toFixed(1)} a second`);
    if (this.#reason === "length") {
      const full = this.#usage.total_tokens >= contextLength;
      facts.push(full ? "cut off, as the context is full: start a new chat" : "cut off at Max tokens");
    }
    return facts.join(" · ");
  }
}
