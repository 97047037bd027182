// The images that go with the next message. They are picked, pasted or dropped.
"use strict";

const MAX_IMAGE_BYTES = 20 * 2 ** 20;
let attached = saved.images ?? []; // Each is { name, url }, with a data URL.
let reading = Promise.resolve(); // Until every file that was given is attached, in order.

const thumbnail = ({ name, url }) => Object.assign(element("img", "thumbnail"), { src: url, alt: name });

function setAttached(images) {
  attached = images;
  const buttons = images.map((image) => {
    const button = Object.assign(element("button", "", thumbnail(image)), { type: "button", title: `Remove ${image.name}` });
    button.ariaLabel = button.title;
    button.addEventListener("click", () => {
      setAttached(attached.filter((other) => other !== image));
      $("prompt").focus();
    });
    return button;
  });
  $("attached").replaceChildren(...buttons);
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("can't be read"));
    reader.readAsDataURL(file);
  });
}

function attach(files) {
  for (const file of files) {
    reading = reading.then(async () => {
      try {
        if (!file.type.startsWith("image/")) throw new Error("isn't an image");
        if (file.size > MAX_IMAGE_BYTES) throw new Error(`is over ${MAX_IMAGE_BYTES / 2 ** 20} MiB`);
        const url = await dataUrl(file);
        setAttached([...attached, { name: file.name, url }]);
      } catch (error) {
        $("attached").append(element("p", "error", `${file.name} ${error.message}.`));
      }
    });
  }
}

/** A chat message's content. */
function contentOf({ message, images = [] }) {
  if (!images.length) return message;
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return message ? [...parts, { type: "text", text: message }] : parts;
}

$("attach").addEventListener("click", () => $("files").click());
$("files").addEventListener("change", () => {
  attach([...$("files").files]);
  $("files").value = ""; // So that the same file can be picked again.
  $("prompt").focus();
});
$("prompt").addEventListener("paste", (event) => {
  // Office programs put a picture of copied text beside the text.
  if ($("attach").hidden || event.clipboardData.getData("text/plain")) return;
  attach([...event.clipboardData.files]);
});
for (const type of ["dragover", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault(); // Or the browser leaves the page, to show the file.
    if (type === "drop" && !$("attach").hidden) attach([...event.dataTransfer.files]);
  });
}

setAttached(attached);
