// The server's load, from /metrics.
"use strict";

const POLL_SECONDS = 2;
const SHOWN_SECONDS = 120;
const STALL_SECONDS = 20;
const clock = () => performance.now() / 1000;

// A series is worked out from `now`, the latest values, and `gain`, their rise since the last.
const mean = (name) => (now, gain) => (1000 * gain(`${name}_sum`)) / gain(`${name}_count`);
const CHARTS = [
  {
    title: "Throughput", unit: "tokens a second", least: 10,
    series: {
      output: (now, gain) => gain("generation_tokens_total") / gain("seconds"),
      prompt: (now, gain) => gain("prompt_tokens_total") / gain("seconds"),
    },
  },
  {
    title: "Latency", unit: "mean, ms", least: 10,
    series: { "per token": mean("inter_token_latency_seconds"), "first token": mean("time_to_first_token_seconds") },
  },
  {
    title: "Queue", unit: "sequences", least: 2,
    series: { running: (now) => now.num_requests_running, waiting: (now) => now.num_requests_waiting },
  },
  {
    title: "Cache", unit: "percent", least: 100,
    series: {
      "in use": (now) => (100 * now.kv_cache_usage_perc) / now.engines,
      "prefix hits": (now, gain) => (100 * gain("prefix_cache_hits_total")) / gain("prefix_cache_queries_total"),
    },
  },
];

const [LEFT, RIGHT, TOP, BOTTOM] = [30, 272, 6, 72];
const figure = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const name in attributes) made.setAttribute(name, attributes[name]);
  made.append(...children);
  return made;
}

class Chart {
  #points = []; // Each is [seconds, first value, second value]. NaN means that nothing happened.

  constructor({ title, unit, least, series }) {
    Object.assign(this, { least, series: Object.values(series) });
    this.latest = ["first", "second"].map((colour) => element("dd", colour, "–"));
    this.plot = shape("svg", { viewBox: `0 0 ${RIGHT} ${BOTTOM + 15}`, "aria-hidden": true });
    const legend = Object.keys(series).map((name, i) => element("div", "", element("dt", "", name), this.latest[i]));
    const caption = element("figcaption", "", title, element("span", "", unit));
    $("charts").append(element("figure", "", caption, element("dl", "", ...legend), this.plot));
    this.#draw(0);
  }

  /** `now` is null while the server gives no figures. */
  add(now, gain) {
    const [end, values] = [clock(), this.series.map((measure) => (now ? measure(now, gain) : NaN))];
    this.#points = this.#points.filter(([seconds]) => seconds > end - SHOWN_SECONDS);
    this.#points.push([end, ...values]);
    values.forEach((value, i) => {
      if (!now) this.latest[i].textContent = "–";
      else if (Number.isFinite(value)) this.latest[i].textContent = figure(Math.round(value * 10) / 10);
    });
    this.#draw(end);
  }

  #draw(end) {
    const most = Math.max(this.least, ...this.#points.flatMap((point) => point.slice(1)).filter(Number.isFinite));
    const power = 10 ** Math.floor(Math.log10(most));
    const top = power * [1, 2, 4, 6, 8, 10].find((digit) => digit * power >= most);
    const x = (seconds) => RIGHT - ((end - seconds) / SHOWN_SECONDS) * (RIGHT - LEFT);
    const y = (value) => BOTTOM - (value / top) * (BOTTOM - TOP);
    const label = (x, y, anchor, text) => shape("text", { x, y, "text-anchor": anchor }, text);
    const levels = [0, top / 2, top];
    this.plot.replaceChildren(
      shape("path", { class: "grid", d: levels.map((level) => `M${LEFT} ${y(level)}H${RIGHT}`).join("") }),
      ...levels.map((level) => label(LEFT - 6, y(level) + 3, "end", figure(level))),
      label(LEFT, BOTTOM + 13, "start", `${SHOWN_SECONDS / 60} min ago`),
      label(RIGHT, BOTTOM + 13, "end", "now"),
      ...this.#paths("second", 2, x, y),
      ...this.#paths("first", 1, x, y),
    );
  }

  /** A line with gaps where there is no value, and a dot for a value between two gaps. */
  #paths(colour, column, x, y) {
    const has = (i) => Number.isFinite(this.#points[i]?.[column]);
    let [line, dots] = ["", ""];
    this.#points.forEach((point, i) => {
      if (!has(i)) return;
      const place = `${x(point[0])} ${y(point[column])}`;
      line += `${has(i - 1) ? "L" : "M"}${place}`;
      if (!has(i - 1) && !has(i + 1)) dots += `M${place}h0`;
    });
    return [shape("path", { class: colour, d: line }), shape("path", { class: `${colour} dots`, d: dots })];
  }
}

/** Each metric, summed over its labels. */
async function readMetrics() {
  const [metrics] = await Promise.all([call("metrics", promptly()), call("health", promptly())]);
  const text = await metrics.text();
  const sums = { seconds: clock(), engines: 0 };
  for (const [, name, value] of text.matchAll(/^vllm:(\w+).* (\S+)$/gm)) {
    sums[name] = (sums[name] ?? 0) + Number(value);
    sums.engines += name === "kv_cache_usage_perc";
  }
  return sums;
}

async function watch() {
  const charts = CHARTS.map((chart) => new Chart(chart));
  let [before, movedAt] = [{}, clock()];
  for (; ; await new Promise((resume) => setTimeout(resume, 1000 * POLL_SECONDS))) {
    if (document.hidden) continue;
    const now = await readMetrics().catch(() => null);
    // A counter falls when the server restarts.
    const gain = (name) => (now[name] >= before?.[name] ? now[name] - before[name] : NaN);
    if (!now?.num_requests_running || gain("iteration_tokens_total_count") !== 0) movedAt = clock();
    const stalled = clock() - movedAt > STALL_SECONDS;
    for (const chart of charts) chart.add(stalled ? null : now, gain);
    if (!now) showStatus(NO_ANSWER);
    else if (stalled) showStatus(`The model has made no progress for over ${STALL_SECONDS} s`);
    else if (!before || ($("login").hidden && !$("status").classList.contains("ready"))) await connect();
    before = now;
  }
}

connect();
watch();
