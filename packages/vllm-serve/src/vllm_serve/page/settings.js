// The settings, and what the tab keeps across a reload.
"use strict";

const STATE_NAME = `vllm-page:${ROOT}`;
const saved = JSON.parse(sessionStorage.getItem(STATE_NAME)) ?? {};

const FIELDS = [...$("settings").elements, $("prompt")];
const NUMBERS = FIELDS.filter((field) => field.inputMode);
const nameOf = (field) => field.id || field.name;
const valueName = (field) => (field.type === "checkbox" ? "checked" : "value");

function fieldValues() {
  return Object.fromEntries(FIELDS.map((field) => [nameOf(field), field[valueName(field)]]));
}

/**
 * Null if it is empty, and NaN if it is no number. These are text fields, since a browser's number
 * field may drop a comma and so read 0,7 as 7.
 */
function numberIn(field) {
  const text = field.value.trim();
  if (!text) return null;
  if (field.inputMode === "numeric") return /^-?\d{1,15}$/.test(text) ? Number(text) : NaN;
  return /^-?(\d+[.,]?\d*|[.,]\d+)(e-?\d\d?)?$/i.test(text) ? Number(text.replace(",", ".")) : NaN;
}

function checkNumber(field) {
  const expected = field.inputMode === "numeric" ? "a whole number of up to 15 digits, with no separators" : "a number, such as 0.7";
  field.setCustomValidity(Number.isNaN(numberIn(field)) ? `Enter ${expected}.` : "");
}

/** The sampling fields of a request. */
function sampling() {
  const fields = Object.fromEntries(NUMBERS.map((field) => [field.name, numberIn(field)]));
  if (fields.max_tokens > contextLength) fields.max_tokens = contextLength;
  return fields;
}

for (const field of FIELDS) field[valueName(field)] = saved.fields?.[nameOf(field)] ?? field[valueName(field)];
for (const field of NUMBERS) {
  field.addEventListener("input", () => checkNumber(field));
  checkNumber(field);
}
