// A reply as its tokens, each with what else could have come.
"use strict";

const ALTERNATIVES = 5;
const PARTIAL = /\uFFFD+/; // How the server spells a token's share of a character.
const scoresOf = new WeakMap();

class TokenView {
  node = element("div", "tokens");
  #decoder = new TextDecoder(); // A token may hold part of a character.
  #text = new TextView(); // Never shown. It knows which tokens are code.

  /** The tokens of a chunk's choice, from a chat or from a completion. `shown` is each one's text. */
  read({ logprobs, text }) {
    const scores = ({ token, logprob }) => ({ token, logprob });
    if (logprobs.content) {
      return logprobs.content.map((entry) => ({
        ...scores(entry),
        shown: entry.bytes ? this.#decoder.decode(Uint8Array.from(entry.bytes), { stream: true }) : entry.token,
        alternatives: entry.top_logprobs.map(scores),
      }));
    }
    return shareOut(text, logprobs.tokens).map((shown, i) => ({
      token: logprobs.tokens[i],
      logprob: logprobs.token_logprobs[i],
      shown,
      alternatives: Object.entries(logprobs.top_logprobs[i]).map(([token, logprob]) => ({ token, logprob })),
    }));
  }

  add(entry) {
    const span = element("span", this.#text.inCode ? "code" : "", entry.shown);
    if (!/[^\n]/.test(entry.shown)) span.classList.add(entry.shown ? "break" : "part");
    span.style.setProperty("--amount", 0.6 * (1 - Math.exp(entry.logprob)));
    span.tabIndex = this.node.firstChild ? -1 : 0; // Arrow keys reach the others.
    scoresOf.set(span, entry);
    this.node.append(span);
    this.#text.add(entry.shown);
  }
}

/**
 * Each token's piece of a chunk's text. A completion gives no bytes, so whole characters are only
 * in the text. Those that tokens share go to the last of them.
 */
function shareOut(text, tokens) {
  return tokens.map((token, i) => {
    const next = tokens[i + 1];
    let end = text.length;
    if (!PARTIAL.test(token)) {
      if (!text.includes(token)) return token; // A special one, such as the end of text.
      if (next !== undefined) end = text.indexOf(token) + token.length;
    } else if (next !== undefined) {
      if (PARTIAL.test(next)) return "";
      if (text.includes(next, 1)) end = text.indexOf(next, 1);
    }
    const piece = text.slice(0, end);
    text = text.slice(end);
    return piece;
  });
}

function spelling(token) {
  const whole = token.split(PARTIAL).join("");
  if (whole === token) return JSON.stringify(token);
  return whole ? `${JSON.stringify(whole)} and a part` : "part of a character";
}

function alternativeRow({ token, logprob }, chosen) {
  const percent = 100 * Math.exp(logprob);
  const label = percent < 0.05 ? "<0.1%" : `${percent.toFixed(1)}%`;
  const cells = [spelling(token), label].map((text) => element("span", "", text));
  const row = element("div", chosen ? "chosen" : "", ...cells);
  row.style.setProperty("--share", `${percent}%`);
  return row;
}

function showAlternatives({ target }) {
  const entry = scoresOf.get(target);
  const box = $("alternatives");
  box.hidden = !entry;
  if (!entry) return;
  const others = entry.alternatives.filter((x) => x.token !== entry.token || x.logprob !== entry.logprob);
  const all = [entry, ...others].sort((a, b) => b.logprob - a.logprob);
  box.replaceChildren(...all.map((each) => alternativeRow(each, each === entry)));
  const { left, top, bottom } = target.getBoundingClientRect();
  const fitsBelow = bottom + box.offsetHeight + 12 < innerHeight;
  box.style.left = `${Math.max(0, Math.min(left, innerWidth - box.offsetWidth - 12))}px`;
  box.style.top = `${fitsBelow ? bottom + 6 : top - box.offsetHeight - 6}px`;
}

const hideAlternatives = () => ($("alternatives").hidden = true);
const showScores = () => $("log").classList.toggle("scored", $("scored").checked);

// A finger doesn't hover: its tap shows them, and its next touch or a scroll hides them.
addEventListener("pointerover", (event) => event.pointerType === "mouse" && showAlternatives(event));
addEventListener("pointerout", (event) => event.pointerType === "mouse" && hideAlternatives());
addEventListener("pointerdown", hideAlternatives);
addEventListener("click", showAlternatives);
addEventListener("focusin", showAlternatives);
addEventListener("focusout", hideAlternatives);
addEventListener("scroll", () => showAlternatives({ target: document.querySelector(":focus-visible") }), true);
addEventListener("keydown", ({ target, key }) => {
  if (key === "Escape") hideAlternatives();
  if (!scoresOf.has(target)) return;
  ({ ArrowLeft: target.previousSibling, ArrowRight: target.nextSibling })[key]?.focus();
});
$("scored").addEventListener("change", showScores);
showScores();
