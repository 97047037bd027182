"""Photos as people have them, bad images, and the guards on URLs and files."""

import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from PIL import Image

from support.checkpoints import checkpoint
from support.engines import greedy, start
from support.servers import CHAT, Server
from support.vision import IMAGE, ask_about, data_url, picture, saved
from support.vision_oracle import VisionOracle, with_images
from vllm.exceptions import VLLMValidationError

FAMILY = "qwen2.5-vl"
PHOTO = picture(56, 40)  # The model takes this size as it is.
GREY = PHOTO.convert("L")
PNG = saved(PHOTO)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media") / "allowed"
    folder.mkdir()
    for path in folder / "a photo.png", folder.parent / "outside.png":
        path.write_bytes(PNG)
    (folder / "link.png").symlink_to(folder.parent / "outside.png")
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    limits = {"max_image_pixels": 10**6, "max_image_bytes": 10**5, "max_image_fetch_seconds": 1}
    guards = {"allowed_local_media_path": folder, "allowed_media_domains": ["127.0.0.1"]}
    with start(checkpoint(FAMILY), limit_mm_per_prompt={"image": 9}, **limits, **guards) as llm:
        yield llm


@pytest.fixture(scope="module")
def site():
    """A web server on loopback, which notes what it was asked for."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            kind, _, target = self.path.partition("?")
            self.send_response({"/to": 302, "/missing": 404}.get(kind, 200))
            self.send_header("Location", target)
            self.end_headers()
            try:
                self.wfile.write(PNG)
                while kind in ("/endless", "/slow"):
                    self.wfile.write(bytes(10 if kind == "/slow" else 10**4))
                    time.sleep(0.05 * (kind == "/slow"))
            except OSError:
                pass

        def log_message(self, *details):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.shutdown()


def seen(llm, source):
    """The pixels that the engine is given."""
    request = llm.llm_engine.preparer.prepare("0", with_images(FAMILY, 1, source), greedy())
    (image,) = request.engine_requests[0].encoder_inputs
    return image.arrays["pixels"].unpack().astype(int)


def on_its_side():
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned clockwise.
    return saved(PHOTO.rotate(90, expand=True), "JPEG", exif=exif, quality=100, subsampling=0)


def with_a_hole(mode):
    """Its top is transparent, over black, and so should come out white."""
    image, expected = PHOTO.convert(mode), PHOTO.convert(mode).convert("RGB")
    image.paste(1 if mode == "P" else 0, (0, 0, 56, 10))
    expected.paste("white", (0, 0, 56, 10))
    return saved(image, **{"transparency": 1} if mode == "P" else {}), expected


FORMS = {
    "rotated by EXIF": (on_its_side(), PHOTO),
    "CMYK": (saved(PHOTO.convert("CMYK"), "JPEG", quality=100), PHOTO),
    "transparent": with_a_hole("RGBA"),
    "transparent grey": with_a_hole("LA"),
    "transparent palette": with_a_hole("P"),
    "grey": (saved(GREY), GREY),
    "16-bit grey": (saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
    "WebP": (saved(PHOTO, "WEBP", lossless=True), PHOTO),
    "array": (np.asarray(PHOTO), PHOTO),
    "tensor": (torch.tensor(np.asarray(PHOTO)).permute(2, 0, 1), PHOTO),
    "wrapped data URL": (data_url(PNG).rstrip("=").replace("AA", "A\r\nA"), PHOTO),
}


@pytest.mark.parametrize("form", FORMS)
def test_an_ordinary_photo_just_works(llm, form):
    source, expected = FORMS[form]
    assert np.abs(seen(llm, source) - np.asarray(expected.convert("RGB"))).max() <= 4


BAD = {
    "not an image": (b"hello", "damaged"),
    "cut short": (PNG[: len(PNG) // 2], "cut short"),
    "empty": ("data:image/png;base64,", "damaged"),
    "not base64": ("data:image/png,abc", "base64"),
    "PostScript": (saved(PHOTO, "EPS"), "none of JPEG"),
    "too many pixels": (saved(Image.new("1", (2000, 2000))), "max_image_pixels"),
    "too many bytes": (PNG + bytes(10**5), "max_image_bytes"),
    "no pixels": (Image.new("RGB", (0, 5)), "0 x 5"),
    "a sliver": (picture(1, 900), "200 times"),
    "floats": (np.zeros((9, 9, 3)), "uint8"),
    "nothing": (None, "PIL image"),
    "a bare path": ("photo.png", "must start with"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_image_is_named_and_harms_nothing(llm, name):
    source, reason = BAD[name]
    with pytest.raises(VLLMValidationError, match=f"Image 1 .*{reason}"):
        llm.generate(with_images(FAMILY, PHOTO, 1, source), greedy())
    assert llm.generate(with_images(FAMILY, PHOTO, 1), greedy(1))[0].finished


@pytest.mark.parametrize(
    ("ids", "data", "message"),
    [
        ([5], {"image": PHOTO}, r"0 image placeholder.* 1 image"),
        ([IMAGE, IMAGE], {"image": PHOTO}, r"2 image placeholder.* 1 image"),
        ([IMAGE], {"image": [PHOTO] * 2}, r"1 image placeholder.* 2 image"),
        ([IMAGE] * 34 + [5, IMAGE], {"image": PHOTO}, r"35 image placeholder.* 1 image"),
        ([IMAGE] * 10, {"image": [PHOTO] * 10}, "limit_mm_per_prompt"),
        ([IMAGE] * 9, {"image": [picture(64, 64)] * 9}, "maximum context length is 512"),
        ([IMAGE] + [5] * 500, {"image": PHOTO}, "maximum context length is 512"),
        ([IMAGE], {"video": [PHOTO]}, "video"),
        ([IMAGE], PHOTO, "must be a dict"),
    ],
)
def test_images_that_do_not_fit_the_prompt(llm, ids, data, message):
    with pytest.raises(VLLMValidationError, match=message):
        llm.generate({"prompt_token_ids": ids, "multi_modal_data": data}, greedy())


def test_truncation_never_cuts_an_image(llm):
    with pytest.raises(VLLMValidationError, match="cut through an image"):
        llm.generate(with_images(FAMILY, PHOTO, 2), greedy(truncate_prompt_tokens=9))
    first = greedy(1, truncate_prompt_tokens=9, truncation_side="right")
    with pytest.raises(VLLMValidationError, match="cut through an image"):
        llm.generate(with_images(FAMILY, PHOTO, 2), first)
    prompt = with_images(FAMILY, 9, PHOTO)
    [cut], [plain] = (
        llm.generate(prompt, first),
        llm.generate([prompt["prompt_token_ids"][:9]], first),
    )
    assert (cut.prompt_token_ids, cut.outputs) == (plain.prompt_token_ids, plain.outputs)


def test_low_detail_fits_an_image_into_512_pixels(monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    photo = picture(1000, 100)

    def length(image, **detail):
        part = {"type": "image_url", "image_url": {"url": data_url(image), **detail}}
        return len(llm.chat([{"role": "user", "content": [part]}], greedy(1))[0].prompt_token_ids)

    sizes = {"mm_processor_kwargs": {"max_pixels": 10**5}, "max_model_len": 2048}
    with start(checkpoint(FAMILY), **sizes) as llm:
        assert length(photo, detail="low") == length(photo.resize((512, 51))) < length(photo)


def test_redirects_can_be_turned_off(llm, site, monkeypatch):
    monkeypatch.setenv("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "0")
    with pytest.raises(VLLMValidationError, match="VLLM_MEDIA_URL_ALLOW_REDIRECTS"):
        seen(llm, f"{site.url}/to?/photo")


def test_files_come_only_from_the_allowed_folder(llm, folder):
    assert (seen(llm, (folder / "a photo.png").as_uri()) == np.asarray(PHOTO)).all()
    for name in "../outside.png", "%2e%2e/outside.png", "link.png", "absent.png", "", "%00":
        with pytest.raises(VLLMValidationError, match="not a readable file within"):
            seen(llm, f"{folder.as_uri()}/{name}")


def test_urls_come_only_from_allowed_hosts(llm, site):
    for path in "/photo", "/to?/photo":
        assert (seen(llm, site.url + path) == np.asarray(PHOTO)).all()
    # The same server, under names that are not allowed.
    elsewhere = f"localhost:{site.server_port}/secret"
    for url in (
        f"http://{elsewhere}",
        f"{site.url}/to?http://{elsewhere}",
        f"{site.url}@{elsewhere}",
    ):
        with pytest.raises(VLLMValidationError, match="allowed_media_domains"):
            seen(llm, url)
    assert "/secret" not in site.asked
    for path, reason in ("missing", "404"), ("endless", "max_image_bytes"), ("slow", "over 1 s"):
        with pytest.raises(VLLMValidationError, match=reason):
            seen(llm, f"{site.url}/{path}")


def in_other_apis(*urls):
    def source(url):
        header, _, data = url.partition(";base64,")
        inline = {"type": "base64", "media_type": header.removeprefix("data:"), "data": data}
        return inline if data else {"type": "url", "url": url}

    [message] = ask_about()
    inputs = [{"type": "input_image", "image_url": url} for url in urls] + message["content"]
    blocks = [{"type": "image", "source": source(url)} for url in urls] + message["content"]
    yield "/v1/responses", {"input": [message | {"content": inputs}], "max_output_tokens": 1}
    yield "/v1/messages", {"messages": [message | {"content": blocks}], "max_tokens": 1}


def test_over_http_with_nothing_allowed_by_default(llm, site, folder):
    images = [PHOTO, picture(30, 70, seed=1)]
    messages = ask_about(*map(data_url, images))
    (expected,) = llm.chat(messages, greedy(logprobs=0))
    VisionOracle(checkpoint(FAMILY)).show(images).check(expected)
    with Server(checkpoint(FAMILY)) as server:
        server.ready()
        for url, reason in (
            (f"{site.url}/secret", "allowed_media_domains"),
            ((folder / "a photo.png").as_uri(), "allowed_local_media_path"),
            (data_url(PNG[:99]), "Image 0"),
        ):
            response = server.post(CHAT, {"messages": ask_about(url)})
            error = response.json()["error"]
            assert (response.status_code, error["param"]) == (400, "messages")
            assert reason in error["message"]
            for path, body in in_other_apis(url):
                assert reason in server.post(path, body).json()["error"]["message"]
        for path, body in in_other_apis(*map(data_url, images)):
            usage = server.json(path, **body)["usage"]
            cached = usage.get("cache_read_input_tokens", 0)
            assert usage["input_tokens"] + cached == len(expected.prompt_token_ids)
        reply = server.chat(
            messages, n=2, temperature=1, top_k=1, ignore_eos=True, return_token_ids=True
        )
        assert server.json("/tokenize", messages=messages)["tokens"] == expected.prompt_token_ids
    assert "/secret" not in site.asked
    assert reply["usage"]["prompt_tokens"] == len(expected.prompt_token_ids)
    assert [x["token_ids"] for x in reply["choices"]] == [expected.outputs[0].token_ids] * 2
