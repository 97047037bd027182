// Text that arrives in pieces. Every character is shown as it is, and code in a fixed-width font.
"use strict";

class TextView {
  node = element("div", "text");
  #line = null; // The element of the unfinished line.
  #block = null; // The open fenced block, and its fence.
  #fence = "";

  constructor(text = "") {
    this.add(text);
  }

  get inCode() {
    return this.#block !== null;
  }

  add(text) {
    for (const [piece] of text.matchAll(/[^\n]*\n|[^\n]+/g)) {
      this.#line ??= (this.#block ?? this.node).appendChild(element("span", ""));
      this.#line.append(piece);
      if (!this.inCode && piece.includes("`")) this.#markInlineCode();
      if (piece.endsWith("\n")) this.#endLine();
    }
  }

  #markInlineCode() {
    const parts = this.#line.textContent.split(/(`[^`]+`)/);
    this.#line.replaceChildren(...parts.map((part, i) => (i % 2 ? element("code", "", part) : part)));
  }

  #endLine() {
    const [, fence, label] = this.#line.textContent.match(/^\s*(`{3,}|~{3,})([^`]*)$/) ?? [];
    if (fence && !this.inCode) {
      this.#fence = fence;
      this.#block = this.node.appendChild(element("pre", "", this.#line));
    } else if (fence?.startsWith(this.#fence) && !label.trim()) {
      this.#block = null;
    }
    this.#line = null;
  }
}
